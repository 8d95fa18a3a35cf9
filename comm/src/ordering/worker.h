#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace lockstep::detail {

/// Runs tasks in order on a thread of its own, which starts with the first task. MPI makes no
/// progress by itself, so this is what lets a collective overlap with computation.
class Worker {
 public:
  std::shared_future<void> submit(std::function<void()> task);

  /// Returns once every submitted task has ended. From within a task it returns at once.
  void drain();

  /// Whether any worker of this process has a task to finish.
  static bool any_busy();
  static bool is_current_thread();

 private:
  void serve(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<void()>> queue_;
  std::shared_future<void> newest_;
  std::jthread thread_;
};

}  // namespace lockstep::detail
