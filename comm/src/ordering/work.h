#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include <ATen/core/Tensor.h>

#include "comm/src/util/owner_process.h"
#include "comm/src/util/polling.h"
#include "comm/src/util/streams.h"

namespace lockstep::detail {

/// An operation that is under way, on a worker's thread or on the device. Copies refer to the same.
class Work {
 public:
  /// What the host's part of it leaves.
  struct Result {
    std::vector<at::Tensor> tensors{};
    /// Follows its part on the device, if it has one.
    std::shared_ptr<c10::Event> end{};
    /// Runs in each wait, and throws if that part has failed.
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
  /// Then throws its error, or else orders the current stream behind it, and returns its results.
  std::vector<at::Tensor> wait() const;

  /// The caller's tensors that its part on the device uses, if any. `wait` ends the loan.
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
  /// With the running one.
  std::deque<std::pair<Work::Task, Work>> queue_;
  Work newest_;
  OwnerProcess process_;
  std::jthread thread_;
};

}  // namespace lockstep::detail
