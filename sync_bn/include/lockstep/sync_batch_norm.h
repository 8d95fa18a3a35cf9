#pragma once

#include <memory>
#include <optional>

#include <torch/nn/cloneable.h>
#include <torch/nn/options/batchnorm.h>
#include <torch/nn/pimpl.h>

#include <lockstep/group.h>

namespace lockstep {

namespace detail {
class NormLayer;
struct ModuleAccess;
}  // namespace detail

/// Batch norm over all ranks of a group, for input of the shape `[N, C, ...]`.
///
/// It has the options, parameters and buffers of LibTorch's layers, so their saved weights are
/// interchangeable. Unlike them it takes a local batch of one value per channel. Every rank must
/// build a group's `SyncBatchNorm` modules in the same order; doing so does not communicate.
class LOCKSTEP_API SyncBatchNormImpl : public torch::nn::Cloneable<SyncBatchNormImpl> {
 public:
  SyncBatchNormImpl(const torch::nn::BatchNormOptions& options, const Group& group,
                    CallSite site = {});

  /// Collective in training mode.
  at::Tensor forward(const at::Tensor& input);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  torch::nn::BatchNormOptions options;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;

 private:
  friend struct detail::ModuleAccess;

  Group group_;
  CallSite site_;
  /// Null while it is desynchronised.
  std::shared_ptr<detail::NormLayer> layer_;
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace lockstep
