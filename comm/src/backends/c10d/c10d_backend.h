#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "comm/src/backends/backend.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/util/streams.h"

namespace c10d {
class Backend;
}

namespace lockstep::detail {

/// The message for an error of NCCL's, with the remedy.
std::string describe_link_failure(std::string_view cause);

/// Collectives on device tensors through a c10d back end, which on CUDA is NCCL. Calls enqueue
/// work and order the current stream behind it; none waits for the device.
class C10dBackend final : public Backend, public std::enable_shared_from_this<C10dBackend> {
 public:
  /// The link outlives `group`, but not its job.
  C10dBackend(c10::intrusive_ptr<c10d::Backend> backend, GroupImpl& group);
  ~C10dBackend() override;

  /// The few reductions that no encoding fits to NCCL take the host's route instead.
  static bool can_reduce(at::ScalarType dtype, Reduce op);

  [[nodiscard]] std::string_view name() const override { return "NCCL"; }
  [[nodiscard]] GroupId group() const { return group_; }
  [[nodiscard]] const std::vector<int>& members() const { return members_; }

  /// Notes the call that later work belongs to, for messages.
  void enter(Waiter::Call call) { call_ = std::move(call); }

  void broadcast(const at::Tensor& data, int root) override;
  void all_reduce(const at::Tensor& data, Reduce op) override;
  void reduce(const at::Tensor& data, Reduce op, int root) override;
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override;
  void all_gather(const at::Tensor& parts, const at::Tensor& part) override;
  void gather(const at::Tensor& parts, const at::Tensor& part, int root) override;
  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) override;
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override;

  /// An `all_reduce` that the current stream does not wait for yet. `finish` runs in the first
  /// wait.
  Work start_all_reduce(const at::Tensor& data, Reduce op, std::function<void()> finish);
  /// As a sum by `start_all_reduce`, but half and bfloat16 travel and add up as they are.
  Work start_sum(const at::Tensor& data);
  /// As `start_sum` of each tensor, in one launch, but of a tensor's equal parts only this rank's
  /// gets the sum.
  Work start_sum_of_parts(const std::vector<at::Tensor>& tensors);

  /// Makes an error that the back end has met the job's device failure. Does not wait.
  void check_health();
  /// Lets queued work finish if all ranks are closing `together`, and else cancels it.
  void close(bool together);
  /// After `close`, once no other thread uses the link.
  void release_backend();

 private:
  /// Runs `use`, and turns its errors into the job's device failure.
  void guarded(const std::function<void()>& use);
  /// Orders the current stream behind what `enqueue` gives the back end.
  void run(const std::function<void()>& enqueue);
  /// Leaves that to the first wait. `tensors` are those that the work touches.
  Work start(const std::vector<at::Tensor>& tensors, const std::function<void()>& enqueue,
             std::function<void()> finish);
  Work start_all_reduce_as_is(const at::Tensor& wire, Reduce op, std::function<void()> finish);

  Job& job_;
  GroupId group_;
  std::vector<int> members_;
  int rank_;
  int size_;
  Waiter::Call call_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace lockstep::detail
