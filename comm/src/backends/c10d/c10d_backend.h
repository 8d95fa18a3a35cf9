#pragma once

#include <atomic>
#include <vector>

#include "comm/src/backends/backend.h"
#include "comm/src/backends/platform.h"
#include "comm/src/bootstrap/bootstrap.h"

namespace c10d {
class Work;
}

namespace lockstep::detail {

/// The message for an error of NCCL's, with the remedy.
std::string describe_nccl_failure(std::string_view cause);

/// Collectives on device tensors through a c10d back end, which on CUDA is NCCL. Each is enqueued
/// on the current stream, and none waits for the device. Only `WorkQueue::launch` may call them.
class C10dBackend : public Backend {
 public:
  C10dBackend(c10::intrusive_ptr<c10d::Backend> backend, Bootstrap ranks, const Platform& platform);
  ~C10dBackend() override;

  [[nodiscard]] std::string_view name() const override { return "NCCL"; }
  [[nodiscard]] const Bootstrap& ranks() const { return ranks_; }

  void broadcast(const at::Tensor& data, int root) override;
  void all_reduce(const at::Tensor& data, Reduce op) override;
  void reduce(const at::Tensor& data, Reduce op, int root) override;
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override;
  void all_gather(const at::Tensor& parts, const at::Tensor& part) override;
  void gather(const at::Tensor& parts, const at::Tensor& part, int root) override;
  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) override;
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override;

  /// As a sum by `all_reduce`, but half and bfloat16 travel and add up as they are.
  void sum(const at::Tensor& data);
  /// As `sum` of each tensor, in one launch, but of a tensor's equal parts only this rank's gets
  /// the sum.
  void sum_parts(const std::vector<at::Tensor>& tensors);

  /// Does not wait.
  [[nodiscard]] bool has_failed() const;
  /// Lets queued work finish if all ranks are closing `together`, and else cancels it.
  void close(bool together);
  /// After `close`, once no other thread uses it.
  void release();

 protected:
  /// Sees that what follows comes after `work`, which on a stream it does by itself.
  virtual void complete(const c10::intrusive_ptr<c10d::Work>& /*work*/) {}

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  Bootstrap ranks_;
  const Platform& platform_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace lockstep::detail
