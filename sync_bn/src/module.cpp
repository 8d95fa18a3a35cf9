#include <ostream>

#include <ATen/ops/batch_norm.h>
#include <fmt/format.h>

#include <lockstep/sync_batch_norm.h>

#include "sync_bn/src/normalize.h"

namespace lockstep {

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& options, const Group& group,
                                     CallSite site)
    : options(options), group_(group), site_(std::move(site)) {
  SyncBatchNormImpl::reset();
}

void SyncBatchNormImpl::reset() {
  const std::int64_t channels = options.num_features();
  if (options.affine()) {
    weight = register_parameter("weight", at::ones({channels}));
    bias = register_parameter("bias", at::zeros({channels}));
  }
  if (options.track_running_stats()) {
    running_mean = register_buffer("running_mean", at::zeros({channels}));
    running_var = register_buffer("running_var", at::ones({channels}));
    num_batches_tracked = register_buffer("num_batches_tracked", at::zeros({}, at::kLong));
  }

  // Building a module is not collective, so its id must not collide with a collective serial.
  constexpr std::uint32_t kLocalSerial = 1U << 31;
  detail::CheckedGroup& group = detail::CheckedGroup::of(group_);
  const int number = group.next_local_serial();
  const std::string name =
      site_.label.empty() ? fmt::format("SyncBatchNorm {}", number) : site_.label;
  layer_ =
      detail::NormLayer::create(group, kLocalSerial | number, detail::labelled(site_, name),
                                channels, {weight, running_mean, running_var, num_batches_tracked});
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  double momentum = options.momentum().value_or(0);
  if (is_training() && options.track_running_stats()) {
    num_batches_tracked.add_(1);
    if (!options.momentum()) momentum = 1 / num_batches_tracked.item<double>();
  }
  if (is_training() && layer_) {
    layer_->use({weight, running_mean, running_var, num_batches_tracked});
    return detail::normalize(layer_, input, weight, bias, {momentum, options.eps()});
  }
  return at::batch_norm(input, weight, bias, running_mean, running_var,
                        is_training() || !options.track_running_stats(), momentum, options.eps(),
                        at::globalContext().userEnabledCuDNN());
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << fmt::format(
      "lockstep::SyncBatchNorm({}, eps={}, momentum={}, affine={}, track_running_stats={}, "
      "ranks={})",
      options.num_features(), options.eps(),
      options.momentum() ? fmt::to_string(*options.momentum()) : "None", options.affine(),
      options.track_running_stats(), layer_ ? group_.size() : 1);
}

}  // namespace lockstep
