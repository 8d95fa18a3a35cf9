#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include "comm/internal/owner_process.h"
#include "sharding/src/offload/use_history.h"

namespace lockstep::detail {

/// Moves streamed weights through the window. See Note [Offloaded weights].
///
/// After each use it copies ahead, on a stream of its own, in the order that `UseHistory` expects.
/// A copy takes the place of weights that are needed later than it is, as in Belady's rule. Events
/// order the copies and the uses, so the host never waits, and a wrong guess only costs a copy.
class WeightCache {
 public:
  /// `hosts` are the weights' bytes in the store. A cache that `poisons` fills what it frees with
  /// NaN.
  WeightCache(const std::vector<at::Tensor>& hosts, at::Tensor window, bool poisons);
  WeightCache(const WeightCache&) = delete;
  WeightCache& operator=(const WeightCache&) = delete;
  ~WeightCache();

  /// The address of a weight, which work on the current stream may read until `put_back`.
  void* fetch(int weight, std::int64_t tokens);
  void put_back(int weight) noexcept;

 private:
  using Time = UseHistory::Time;

  struct Weight {
    at::Tensor host;
    /// Null if the driver refused to pin the memory.
    std::shared_ptr<void> pinned{};
    /// In the window; unset if the weight is absent.
    std::optional<std::int64_t> offset{};
    /// The end of the latest copy.
    std::shared_ptr<c10::Event> arrival{};
    bool is_held = false;
    /// Memory outside the window, for an operator whose weights do not fit in the window together.
    at::Tensor overflow{};
  };

  void pin_all();
  /// The place for `bytes` whose occupants are needed last; unset if all have one needed by `time`.
  [[nodiscard]] std::optional<std::int64_t> find_room(std::int64_t bytes, Time time) const;
  /// Starts the copy of a weight that is needed at `time`, if there is room.
  bool load(int weight, Time time);

  std::mutex mutex_;
  std::vector<Weight> weights_;
  at::Tensor window_;
  bool poisons_;
  /// Maps offsets in the window to weights.
  std::map<std::int64_t, int> occupants_;
  UseHistory history_;
  /// Unset on the CPU.
  std::optional<c10::Stream> copy_stream_;
  /// The streams that have read from the window.
  std::vector<c10::Stream> readers_;
  OwnerProcess process_;
};

}  // namespace lockstep::detail
