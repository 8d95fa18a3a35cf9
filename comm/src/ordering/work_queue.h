#pragma once

#include <unordered_map>

#include "comm/internal/deferred_work.h"
#include "comm/src/ordering/watchdog.h"
#include "comm/src/ordering/work.h"

namespace lockstep::detail {

/// Orders all of a rank's device work, in all its groups. NCCL and staging pair calls by order
/// alone, and kernels of two communicators that run at once can each hold what the other waits for.
/// So all launches go to one stream, in the order of the program's calls, asynchronous ones too.
/// Note [Deferred work] describes the one exception.
class WorkQueue {
 public:
  using Task = std::function<std::vector<at::Tensor>()>;

  /// `job` must outlive the queue, and the queue its work.
  explicit WorkQueue(Diagnostics& job) : job_(job) {}

  /// Runs `task`, which makes blocking calls on `tensors`, on the thread of `worker`. For a GPU
  /// `device` it runs on the queue's stream, behind the current stream's work so far. A task that
  /// `may_use_gpu_link` keeps its place in the order.
  Work submit(Worker& worker, at::Device device, bool may_use_gpu_link,
              const std::vector<at::Tensor>& tensors, Task task);

  /// Whether a call on the GPU link would have to wait for an earlier call.
  [[nodiscard]] bool has_earlier_call() const { return !newest().has_ended_on_host(); }

  /// Runs before the check of a call that may use the GPU link, and waits for the call's turn.
  void prepare(CheckHeader& header);

  /// Runs `enqueue`, which calls `backend`, on the queue's stream, behind the current stream's work
  /// so far. `tensors` are those that may be freed before the wait, and `bytes` is for the profile.
  Work launch(const DeviceBackend& backend, const Waiter::Call& call, std::int64_t bytes,
              const std::function<void()>& enqueue, const std::vector<at::Tensor>& tensors = {});

  /// See `CheckedGroup::defer`.
  void defer(DeferredWork* work);
  [[nodiscard]] DeferredWork& deferred() const;

  /// A back end must be added before its first launch.
  void add(std::shared_ptr<DeviceBackend> backend, at::Device device);
  /// See `BackendSet::find_unused`.
  [[nodiscard]] std::shared_ptr<DeviceBackend> find_unused(const std::vector<int>& members) const {
    return backends_ ? backends_->find_unused(members) : nullptr;
  }
  /// Waits until what has been launched has ended, or has failed.
  void synchronize();
  /// Lets launched work finish if all ranks are closing `together`, and else cancels it.
  void close(bool together);

 private:
  c10::Stream stream_of(at::Device device);
  /// The newest task that may use the GPU link.
  [[nodiscard]] Work newest() const;
  void wait_for_tasks();
  /// Ends the loans of finished work. A program that uses futures never calls `wait`, which would.
  void settle_loans();
  void throw_if_failed(const Waiter::Call& call) const;

  Diagnostics& job_;
  mutable std::mutex mutex_;
  std::unordered_map<at::Device, c10::Stream> streams_;
  Work newest_;
  /// The submitted work that has a loan.
  std::vector<Work> borrowers_;
  DeferredWork* deferred_ = nullptr;
  /// The first back end that is added makes these two.
  std::optional<BackendSet> backends_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace lockstep::detail
