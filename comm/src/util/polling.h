#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

namespace lockstep::detail {

using Duration = std::chrono::steady_clock::duration;

/// Whether this is one of Lockstep's own threads, and not one that the program calls from.
inline thread_local bool is_background_thread = false;

/// The program's thread and the workers that have a task, less those that wait for such a task.
inline std::atomic<int> runnable_threads = 1;

/// If set, says whether the program has threads that have made no call yet, but might.
inline std::atomic<bool (*)()> has_other_threads = nullptr;

/// If set, the program's thread calls it every few milliseconds of a long wait. What it throws ends
/// the wait, and breaks the group.
inline std::atomic<void (*)()> interrupt_check = nullptr;

inline void check_for_interrupt() {
  if (const auto check = interrupt_check.load(); check != nullptr && !is_background_thread) check();
}

/// Counts the time in which this process was running. It must be read several times a second: a
/// longer gap is taken for a stop, as by Ctrl-Z or a scheduler.
class Stopwatch {
 public:
  Duration read() {
    const auto now = std::chrono::steady_clock::now();
    return total_ +=
           std::min<Duration>(now - std::exchange(last_, now), std::chrono::milliseconds(500));
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Duration total_{};
};

/// Returns once `ready()` holds. It yields at first, and then sleeps for a few percent of the wait
/// so far. From 100 ms on it calls `on_long_wait(waited)` between the sleeps.
template <class Ready, class OnLongWait>
void poll_until(const Ready& ready, const OnLongWait& on_long_wait) {
  using namespace std::chrono_literals;
  Stopwatch stopwatch;
  while (!ready()) {
    const Duration waited = stopwatch.read();
    if (waited >= 100ms) {
      check_for_interrupt();
      on_long_wait(waited);
    }
    waited < 2ms ? std::this_thread::yield()
                 : std::this_thread::sleep_for(std::min<Duration>(waited / 32, 5ms));
  }
}

inline double seconds_in(Duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace lockstep::detail
