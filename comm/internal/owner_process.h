#pragma once

#include <pthread.h>

#include <cstdlib>
#include <functional>
#include <memory>
#include <utility>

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

/// Has `exit` call `hook` with the exit status, but not in a forked child.
inline void at_own_exit(std::function<void(int status)> hook) {
  using Hook = std::pair<OwnerProcess, std::function<void(int)>>;
  const auto call = [](int status, void* argument) {
    const std::unique_ptr<Hook> own(static_cast<Hook*>(argument));
    if (own->first.is_this_one()) own->second(status);
  };
  on_exit(call, new Hook(OwnerProcess(), std::move(hook)));
}

}  // namespace lockstep::detail
