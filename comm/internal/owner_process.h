#pragma once

#include <pthread.h>

namespace lockstep::detail {

/// Remembers the process that made an object. A forked child has a copy of the object, but none of
/// its threads, and must leave alone what it shares with the parent.
class OwnerProcess {
 public:
  /// Needs no system call.
  [[nodiscard]] bool is_this_one() const { return forks_ == forks(); }

 private:
  static int forks() {
    static int count = 0;
    [[maybe_unused]] static const int registered =
        pthread_atfork(nullptr, nullptr, [] { ++count; });
    return count;
  }

  int forks_ = forks();
};

}  // namespace lockstep::detail
