#pragma once

#include <cmath>

#include <lockstep/world.h>

namespace lockstep::python {

using Seconds = double;

inline std::chrono::milliseconds in_milliseconds(Seconds time) {
  constexpr double kLongest = 1e9;
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(std::fmax(-kLongest, std::fmin(time, kLongest))));
}

/// One owner of a `World`, until it is closed. Garbage collection must not end a `World`: only the
/// process's exit status says whether the other ranks are to be waited for.
class OpenWorld {
 public:
  explicit OpenWorld(std::shared_ptr<World> world)
      : world_(std::make_unique<std::shared_ptr<World>>(std::move(world))) {}
  OpenWorld(OpenWorld&&) = default;
  OpenWorld& operator=(OpenWorld&&) = delete;
  ~OpenWorld() { std::ignore = world_.release(); }

  [[nodiscard]] const std::shared_ptr<World>& get() const { return *world_; }
  void close() { world_.reset(); }

 private:
  std::unique_ptr<std::shared_ptr<World>> world_;
};

}  // namespace lockstep::python
