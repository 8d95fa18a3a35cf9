#include <algorithm>
#include <cmath>

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <lockstep/data_parallel.h>

#include "sharding/src/model/torchscript.h"
#include "sharding/src/reducer/data_parallel_impl.h"
#include "sharding/src/tensors/gradient_math.h"

namespace lockstep {

using detail::CheckedGroup;
using detail::DataParallelImpl;
using detail::ModelView;

DataParallel::DataParallel(const torch::nn::Module& model, const Group& group,
                           const DataParallelOptions& options, CallSite site)
    : impl_(std::make_shared<DataParallelImpl>(CheckedGroup::of(group), ModelView::of(model),
                                               options, std::move(site))) {}

DataParallel::DataParallel(const torch::jit::Module& model, const Group& group,
                           const DataParallelOptions& options, CallSite site)
    : impl_(std::make_shared<DataParallelImpl>(CheckedGroup::of(group), ModelView::of(model),
                                               options, std::move(site))) {
  for (const detail::FixedMode& fixed : detail::find_fixed_modes(model)) {
    if (group.rank() != 0 || !fixed.is_dropout || fixed.is_training || !fixed.is_traced ||
        !fixed.always_runs)
      continue;
    detail::advise(
        fmt::format("the dropout of '{}' was traced in evaluation mode, so it stays off in "
                    "training. To train with it, call model.train() before torch.jit.trace.",
                    fixed.module));
    break;
  }
}

DataParallel::DataParallel(const std::vector<at::Tensor>& parameters, const Group& group,
                           const DataParallelOptions& options, CallSite site)
    : impl_(std::make_shared<DataParallelImpl>(CheckedGroup::of(group), ModelView::of(parameters),
                                               options, std::move(site))) {}

DataParallel::DataParallel(DataParallel&&) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&&) noexcept = default;
DataParallel::~DataParallel() = default;

StepResult DataParallel::backward(const at::Tensor& loss, CallSite site) {
  return impl_->run({.loss = loss, .has_weight = false}, site);
}

void DataParallel::accumulate(const at::Tensor& loss, CallSite site) {
  impl_->run({.loss = loss, .has_weight = false, .is_last = false}, site);
}

StepResult DataParallel::backward_sum(const at::Tensor& summed_loss, CallSite site) {
  return impl_->run({.loss = summed_loss, .has_weight = false, .is_summed = true}, site);
}

void DataParallel::accumulate_sum(const at::Tensor& summed_loss, CallSite site) {
  impl_->run({.loss = summed_loss, .has_weight = false, .is_summed = true, .is_last = false}, site);
}

StepResult DataParallel::backward(const at::Tensor& mean_loss, double weight, CallSite site) {
  return impl_->run({.loss = mean_loss, .weight = weight}, site);
}

void DataParallel::accumulate(const at::Tensor& mean_loss, double weight, CallSite site) {
  impl_->run({.loss = mean_loss, .weight = weight, .is_last = false}, site);
}

StepResult DataParallel::backward_sum(const at::Tensor& summed_loss, double weight, CallSite site) {
  return impl_->run({.loss = summed_loss, .weight = weight, .is_summed = true}, site);
}

void DataParallel::accumulate_sum(const at::Tensor& summed_loss, double weight, CallSite site) {
  impl_->run({.loss = summed_loss, .weight = weight, .is_summed = true, .is_last = false}, site);
}

StepResult DataParallel::backward(const at::Tensor& mean_loss, const at::Tensor& weight,
                                  CallSite site) {
  return impl_->run({.loss = mean_loss, .weight_tensor = weight}, site);
}

void DataParallel::accumulate(const at::Tensor& mean_loss, const at::Tensor& weight,
                              CallSite site) {
  impl_->run({.loss = mean_loss, .weight_tensor = weight, .is_last = false}, site);
}

StepResult DataParallel::backward_sum(const at::Tensor& summed_loss, const at::Tensor& weight,
                                      CallSite site) {
  return impl_->run({.loss = summed_loss, .weight_tensor = weight, .is_summed = true}, site);
}

void DataParallel::accumulate_sum(const at::Tensor& summed_loss, const at::Tensor& weight,
                                  CallSite site) {
  impl_->run({.loss = summed_loss, .weight_tensor = weight, .is_summed = true, .is_last = false},
             site);
}

StepResult DataParallel::idle(CallSite site) {
  return impl_->run({}, site);
}

at::Tensor DataParallel::clip_grad_norm(double max_norm, CallSite site) {
  const c10::NoGradGuard no_grad;
  const std::string operation = fmt::format("clip_grad_norm({})", max_norm);
  detail::CollectiveCall call{.operation = operation, .site = std::move(site), .op = Reduce::max};
  if (std::isnan(max_norm) || max_norm < 0)
    call.set_error("expected a limit of 0 or more. Correct it.");
  call.set_error(impl_->problem_with_gradients());
  detail::ShardedParams& sharded_params = impl_->sharded_params();
  const std::vector<detail::NamedTensor>& parameters = impl_->replica().parameters;

  std::vector<at::Tensor> sharded;
  std::vector<at::Tensor> gradients;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& gradient = parameters[i].tensor.grad();
    if (!gradient.defined()) continue;
    call.set_error(sharded_params.problem_with_gradient(i));
    gradients.push_back(gradient);
    if (sharded_params.is_sharded(i)) sharded.push_back(gradient);
  }
  // Where the ranks' norms add up, a gradient that all of them hold must count once.
  const bool counts_all = !sharded_params.any() || impl_->group().rank() == 0;
  at::Tensor norm =
      detail::norm_of_all(counts_all ? gradients : sharded, impl_->replica().device());
  if (sharded_params.any()) {
    // In double, since ranks that count different gradients may have come to different types.
    const at::Tensor square = norm.to(at::kDouble).square();
    call.op = Reduce::sum;
    detail::all_reduce(impl_->group(), std::move(call), square);
    const bool has_double = std::ranges::any_of(gradients, [](const at::Tensor& gradient) {
      return c10::toRealValueType(gradient.scalar_type()) == at::kDouble;
    });
    norm = square.sqrt().to(has_double ? at::kDouble : at::kFloat);
  } else {
    // Ranks with different thread counts may round differently, and must not drift apart by it.
    detail::all_reduce(impl_->group(), std::move(call), norm);
  }

  // The small term is the one in LibTorch's clip_grad_norm_, whose results these match.
  const at::Tensor factor = norm.add(1e-6).reciprocal_().mul_(max_norm).clamp_max_(1);
  detail::scale_all(impl_->coalesce(gradients), factor);
  sharded_params.record_gradients();
  return norm;
}

std::vector<UnusedParameter> DataParallel::unused_parameters() const {
  return impl_->unused();
}

double DataParallel::loss_scale() const {
  return impl_->scaler().scale();
}

void DataParallel::verify_replicas(CallSite site) const {
  verify_replicas(impl_->group().handle(), std::move(site));
}

void DataParallel::verify_replicas(const Group& buffer_group, CallSite site) const {
  std::ignore = impl_->replica().refresh_buffers();
  detail::require_same_values(impl_->replica(), impl_->group(), CheckedGroup::of(buffer_group),
                              {.operation = "verify_replicas", .site = std::move(site)});
}

}  // namespace lockstep
