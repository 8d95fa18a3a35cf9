#pragma once

#include "comm/src/backends/device_backend.h"
#include "comm/src/backends/host_copy/pipeline.h"

namespace lockstep::detail {

/// Collectives among the GPUs of one machine, by their copy engines. Each element is reduced on
/// one GPU, so every rank gets the same bits.
class StagingBackend final : public DeviceBackend {
 public:
  /// As `Pipeline`.
  StagingBackend(std::shared_ptr<SharedMemory> memory, const Bootstrap& ranks, at::Device device);

  [[nodiscard]] std::string_view name() const override { return "staging"; }

  void broadcast(const at::Tensor& data, int root) override;
  void all_reduce(const at::Tensor& data, Reduce op) override;
  void reduce(const at::Tensor& data, Reduce op, int root) override;
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override;
  void all_gather(const at::Tensor& parts, const at::Tensor& part) override;
  void gather(const at::Tensor& parts, const at::Tensor& part, int root) override;
  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) override;
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override;

  void sum(const at::Tensor& data) override { all_reduce(data, Reduce::sum); }
  void sum_parts(const std::vector<at::Tensor>& tensors) override;

  [[nodiscard]] bool has_failed() const override { return pipeline_.is_cancelled(); }
  [[nodiscard]] bool ends_alone() const override { return true; }
  void warn_peers() override { pipeline_.warn_peers(); }
  void close(bool together) override;
  void release() override { pipeline_.release(); }

 private:
  using Tensors = Pipeline::Tensors;

  /// The bytes of each rank's part. Later parts may be shorter, or empty.
  [[nodiscard]] Tensors split(const at::Tensor& whole, std::int64_t alignment = 1) const;
  /// Copies what each rank sends this one to its place in `received`, if it has one.
  void move(const Tensors& sent, const Tensors& received, std::int64_t longest);
  /// Reduces this rank's part of every rank's `parts` into `result`, which may be that part.
  void combine(const at::Tensor& result, const Tensors& parts, at::ScalarType dtype, Reduce op);

  Pipeline pipeline_;
  /// Room on the device for a piece from each rank.
  at::Tensor scratch_;
};

}  // namespace lockstep::detail
