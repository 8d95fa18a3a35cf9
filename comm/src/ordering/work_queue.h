#pragma once

#include <unordered_map>

#include "comm/src/ordering/watchdog.h"
#include "comm/src/ordering/work.h"

namespace lockstep::detail {

/// Orders all of a rank's device work, in all its groups. NCCL and staging pair calls by order
/// alone, and kernels of two communicators that run at once can each hold what the other waits for.
/// So all go to one stream, in the order of the program's calls, asynchronous ones too.
///
/// Gradient buckets are the exception, since ranks that use different parameters fill theirs at
/// different moments. They are launched as they fill, and any other call first has every rank catch
/// up with the one that has launched the most. While layers may still communicate in backward, they
/// are launched only right after a layer's call, as far as they are ready on every rank.
class WorkQueue {
 public:
  using Task = std::function<std::vector<at::Tensor>()>;

  /// The buckets of the step that is open on this rank.
  struct Buckets {
    /// How many have been launched as they filled.
    std::function<int()> count_launched;
    /// How many could be launched now. Unset unless they wait for layers' calls.
    std::function<int()> count_ready;
    /// Launches that many, full or not; if `as_they_fill`, the rest need not wait any more.
    std::function<void(int count, bool as_they_fill)> launch;
    /// Whether this rank's own backward pass is over.
    bool is_finished = false;
  };

  /// `job` must outlive the queue, and the queue its work.
  explicit WorkQueue(Diagnostics& job) : job_(job) {}

  /// Runs `task`, which makes blocking calls on `tensors`, on the thread of `worker`. For a GPU
  /// `device` it runs on the queue's stream, behind the current stream's work so far. A task that
  /// `may_launch` keeps its place in the order.
  Work submit(Worker& worker, at::Device device, bool may_launch,
              const std::vector<at::Tensor>& tensors, Task task);

  /// Whether a call that may launch would have to wait for an earlier one.
  [[nodiscard]] bool has_earlier_call() const { return !newest().has_ended_on_host(); }

  /// Before and after the check of a call that may launch.
  void prepare(CheckHeader& header);
  void catch_up(const CheckHeader& outcome) const;

  /// Runs `enqueue`, which calls `backend`, on the queue's stream, behind the current stream's work
  /// so far. `tensors` are those that may be freed before the wait, and `bytes` is for the profile.
  Work launch(const DeviceBackend& backend, const Waiter::Call& call, std::int64_t bytes,
              const std::function<void()>& enqueue, const std::vector<at::Tensor>& tensors = {});

  void set_buckets(Buckets buckets);
  /// Held by a layer's graph node until it has communicated, or can no longer.
  [[nodiscard]] std::shared_ptr<void> expect_layer() const { return pending_layers_; }
  /// For a layer that ran without a graph: it may be recomputed at any point of backward.
  void expect_recomputation() { may_recompute_ = true; }
  [[nodiscard]] bool layers_pending() const {
    return pending_layers_.use_count() > 1 || may_recompute_;
  }
  /// For a layer's call in backward: before its check, and after its launch.
  void offer_buckets(CheckHeader& header) const;
  void launch_buckets(const CheckHeader& outcome) const;
  void end_step();

  /// Before its first launch.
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
  /// The newest task that may launch.
  [[nodiscard]] Work newest() const;
  void wait_for_tasks();
  /// Ends the loans of work that has ended, which a program that uses futures never waits for.
  void settle_loans();
  void throw_if_failed(const Waiter::Call& call) const;

  Diagnostics& job_;
  mutable std::mutex mutex_;
  std::unordered_map<at::Device, c10::Stream> streams_;
  Work newest_;
  /// The submitted work that has a loan.
  std::vector<Work> borrowers_;
  Buckets buckets_;
  std::shared_ptr<void> pending_layers_ = std::make_shared<char>();
  std::atomic<bool> may_recompute_ = false;
  /// There are these from the first back end on.
  std::optional<BackendSet> backends_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace lockstep::detail
