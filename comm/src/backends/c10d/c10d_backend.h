#pragma once

#include <atomic>
#include <vector>

#include "comm/src/backends/device_backend.h"
#include "comm/src/backends/platform.h"

namespace c10d {
class Work;
}

namespace lockstep::detail {

/// Collectives through a c10d back end, which on CUDA is NCCL.
class C10dBackend : public DeviceBackend {
 public:
  /// The few reductions that no `WireFormat` fits take the host's route instead.
  static bool offers(at::ScalarType dtype, Reduce op);

  C10dBackend(c10::intrusive_ptr<c10d::Backend> backend, Bootstrap ranks);
  ~C10dBackend() override;

  [[nodiscard]] std::string_view name() const override { return "NCCL"; }

  /// Makes it the back end of a group with the same members, once nothing else uses it.
  void serve(Bootstrap ranks, bool keeps_half);

  void broadcast(const at::Tensor& data, int root) override;
  void all_reduce(const at::Tensor& data, Reduce op) override;
  void reduce(const at::Tensor& data, Reduce op, int root) override;
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override;
  void all_gather(const at::Tensor& parts, const at::Tensor& part) override;
  void gather(const at::Tensor& parts, const at::Tensor& part, int root) override;
  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) override;
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override;

  void sum(const at::Tensor& data) override;
  void sum_parts(const std::vector<at::Tensor>& tensors) override;

  [[nodiscard]] bool has_failed() const override;
  [[nodiscard]] bool ends_alone() const override { return false; }
  void close(bool together) override;
  void release() override;

 protected:
  /// Sees that what follows comes after `work`.
  virtual void complete(const c10::intrusive_ptr<c10d::Work>& work);

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  bool keeps_half_ = false;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace lockstep::detail
