#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include <ATen/core/Tensor.h>

#include "comm/internal/owner_process.h"
#include "comm/src/ordering/loan.h"
#include "comm/src/util/polling.h"

namespace lockstep::detail {

/// An operation that is under way. It has a part on the host, which a worker's thread may run, and
/// may have a part on the device. All copies of a `Work` refer to one operation.
class Work {
 public:
  /// What the host's part returns.
  struct Result {
    std::vector<at::Tensor> tensors{};
    /// Marks the end of the device's part, if there is one.
    std::shared_ptr<c10::Event> end{};
    /// Runs in each wait, and throws if the device's part has failed.
    std::function<void()> check_device{};
  };
  using Task = std::function<Result()>;

  /// Work that has ended.
  Work() = default;
  /// Runs the host's part now. What it throws is thrown by `wait`.
  explicit Work(const Task& task);

  /// Work that lasts until `finish`, from any thread, runs its host's part.
  static Work unfinished();
  void finish(const Task& task) const;

  /// Whether it has ended, in success or failure.
  [[nodiscard]] bool is_ready() const;
  [[nodiscard]] bool has_ended_on_host() const;
  [[nodiscard]] bool has_failed() const;
  /// Returns once the host's part has ended, in success or failure, or else after `limit`.
  void wait_on_host(Duration limit = Duration::max()) const;
  /// Waits for the host's part, and throws its error. Otherwise queues the current stream behind
  /// the device's part, and returns the results.
  std::vector<at::Tensor> wait() const;

  /// The caller's tensors that the device's part uses, if any. `wait` ends the loan.
  std::shared_ptr<Loan> loan;

 private:
  friend class Worker;
  struct State;

  std::shared_ptr<State> state_;
};

/// Runs tasks in order on a thread of its own, which starts with the first task. Neither shared
/// memory nor MPI makes progress by itself, so this is what lets a collective overlap with compute.
class Worker {
 public:
  Work submit(Work::Task task);

  /// Returns once every submitted task has ended. From within a task it returns at once.
  void drain() {
    if (!is_background_thread) std::exchange(newest_, {}).wait_on_host();
  }

 private:
  void serve(const std::stop_token& stop);

  std::condition_variable_any wake_;
  /// The first task is the one that is running.
  std::deque<std::pair<Work::Task, Work>> queue_;
  Work newest_;
  OwnerProcess process_;
  std::jthread thread_;
};

}  // namespace lockstep::detail
