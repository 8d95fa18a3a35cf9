#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "comm/src/util/polling.h"

namespace lockstep::detail {

/// Why this rank's device back ends cannot be used any more. They fail together, since a stream
/// that waits for one of them holds up the others.
class DeviceFailure {
 public:
  /// Keeps the first, which is the cause of any others. `reason` includes the remedy.
  void set(std::string reason) {
    const std::scoped_lock lock(mutex_);
    if (!has_occurred_) reason_ = std::move(reason);
    has_occurred_ = true;
  }

  [[nodiscard]] bool has_occurred() const { return has_occurred_; }
  /// Only once it has occurred.
  [[nodiscard]] const std::string& reason() const { return reason_; }

  /// Notes that the program is being thrown an error, which counts once the failure has occurred.
  /// Until then it would take whatever cancelled work leaves in a tensor for a result.
  void note_thrown() {
    if (!is_background_thread) was_thrown_ = has_occurred();
  }
  [[nodiscard]] bool was_thrown() const { return was_thrown_; }

 private:
  std::mutex mutex_;
  std::string reason_;
  std::atomic<bool> has_occurred_ = false;
  std::atomic<bool> was_thrown_ = false;
};

}  // namespace lockstep::detail
