#pragma once

#include <chrono>
#include <functional>
#include <string>

namespace lockstep::launch {

struct ChildResult {
  bool timed_out = false;
  /// Whether it ended in time, with status 0.
  bool succeeded = false;
  std::string out;
  std::string err;
};

/// Runs `work` in a child process, which exits with what it returns, and collects its output. At
/// the deadline the child is ended with everything that it started. This returns even if one of
/// them is stuck in a driver and cannot die.
ChildResult run_child(const std::function<int()>& work, std::chrono::seconds deadline);

}  // namespace lockstep::launch
