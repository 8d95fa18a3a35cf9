#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace examples {

/// A progress bar on standard error. It redraws in place where a person watches, and else writes a
/// line now and then.
class ProgressBar {
 public:
  /// Only one rank's bar should be `visible`.
  ProgressBar(std::string title, std::int64_t total, bool visible);

  void advance(std::string_view note);

 private:
  using Clock = std::chrono::steady_clock;

  std::string title_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  bool visible_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_ = start_;
};

}  // namespace examples
