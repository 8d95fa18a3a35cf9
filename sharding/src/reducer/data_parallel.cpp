#include <algorithm>
#include <cmath>

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <lockstep/data_parallel.h>

#include "comm/src/frontends/torchscript.h"
#include "comm/src/util/text.h"
#include "sharding/src/reducer/data_parallel_impl.h"
#include "sharding/src/reducer/gradient_math.h"

namespace lockstep {

using detail::GroupAccess;
using detail::Replica;
using detail::Stepper;

DataParallel::DataParallel(const torch::nn::Module& model, const Group& group,
                           const DataParallelOptions& options, CallSite site)
    : stepper_(std::make_shared<Stepper>(GroupAccess::state(group), Replica::of(model), options,
                                         std::move(site))) {}

DataParallel::DataParallel(const torch::jit::Module& model, const Group& group,
                           const DataParallelOptions& options, CallSite site)
    : stepper_(std::make_shared<Stepper>(GroupAccess::state(group), Replica::of(model), options,
                                         std::move(site))) {
  for (const detail::FixedMode& fixed : detail::find_fixed_modes(model)) {
    if (group.rank() != 0 || !fixed.is_dropout || fixed.is_training || !fixed.is_traced ||
        !fixed.always_runs)
      continue;
    detail::notify(
        fmt::format("the dropout of '{}' was traced in evaluation mode, so it stays off in "
                    "training. To train with it, call model.train() before torch.jit.trace.",
                    fixed.module));
    break;
  }
}

DataParallel::DataParallel(const std::vector<at::Tensor>& parameters, const Group& group,
                           const DataParallelOptions& options, CallSite site)
    : stepper_(std::make_shared<Stepper>(GroupAccess::state(group), Replica::of(parameters),
                                         options, std::move(site))) {}

DataParallel::DataParallel(DataParallel&&) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&&) noexcept = default;
DataParallel::~DataParallel() = default;

StepResult DataParallel::backward(const at::Tensor& mean_loss, double weight, CallSite site) {
  return stepper_->run({.loss = mean_loss, .weight = weight}, site);
}

void DataParallel::accumulate(const at::Tensor& mean_loss, double weight, CallSite site) {
  stepper_->run({.loss = mean_loss, .weight = weight, .is_last = false}, site);
}

StepResult DataParallel::backward_sum(const at::Tensor& summed_loss, double weight, CallSite site) {
  return stepper_->run({.loss = summed_loss, .weight = weight, .is_summed = true}, site);
}

void DataParallel::accumulate_sum(const at::Tensor& summed_loss, double weight, CallSite site) {
  stepper_->run({.loss = summed_loss, .weight = weight, .is_summed = true, .is_last = false}, site);
}

StepResult DataParallel::backward(const at::Tensor& mean_loss, const at::Tensor& weight,
                                  CallSite site) {
  return stepper_->run({.loss = mean_loss, .weight_tensor = weight}, site);
}

void DataParallel::accumulate(const at::Tensor& mean_loss, const at::Tensor& weight,
                              CallSite site) {
  stepper_->run({.loss = mean_loss, .weight_tensor = weight, .is_last = false}, site);
}

StepResult DataParallel::backward_sum(const at::Tensor& summed_loss, const at::Tensor& weight,
                                      CallSite site) {
  return stepper_->run({.loss = summed_loss, .weight_tensor = weight, .is_summed = true}, site);
}

void DataParallel::accumulate_sum(const at::Tensor& summed_loss, const at::Tensor& weight,
                                  CallSite site) {
  stepper_->run({.loss = summed_loss, .weight_tensor = weight, .is_summed = true, .is_last = false},
                site);
}

StepResult DataParallel::idle(CallSite site) {
  return stepper_->run({}, site);
}

at::Tensor DataParallel::clip_grad_norm(double max_norm, CallSite site) {
  const c10::NoGradGuard no_grad;
  const std::string operation = fmt::format("clip_grad_norm({})", max_norm);
  detail::Signature call{.operation = operation, .site = std::move(site), .op = Reduce::max};
  if (std::isnan(max_norm) || max_norm < 0)
    call.object("expected a limit of 0 or more. Correct it.");
  call.object(stepper_->problem_with_gradients());
  detail::Claims& claims = stepper_->claims();
  const std::vector<detail::NamedTensor>& parameters = stepper_->replica().parameters;

  std::vector<at::Tensor> sharded;
  std::vector<at::Tensor> gradients;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& gradient = parameters[i].tensor.grad();
    if (!gradient.defined()) continue;
    call.object(claims.problem_with_gradient(i));
    gradients.push_back(gradient);
    if (claims.is_sharded(i)) sharded.push_back(gradient);
  }
  // Where the ranks' norms add up, a gradient that all of them hold must count once.
  const bool counts_all = !claims.any() || stepper_->group().rank() == 0;
  at::Tensor norm =
      detail::norm_of_all(counts_all ? gradients : sharded, stepper_->replica().device());
  if (claims.any()) {
    // In double, since ranks that count different gradients may have come to different types.
    const at::Tensor square = norm.to(at::kDouble).square();
    call.op = Reduce::sum;
    detail::all_reduce(stepper_->group(), std::move(call), square);
    const bool has_double =
        std::ranges::count(gradients, at::kDouble, &at::Tensor::scalar_type) > 0;
    norm = square.sqrt().to(has_double ? at::kDouble : at::kFloat);
  } else {
    // Ranks with different thread counts may round differently, and must not drift apart by it.
    detail::all_reduce(stepper_->group(), std::move(call), norm);
  }

  // The small term is the one in LibTorch's clip_grad_norm_, whose results these match.
  const at::Tensor factor = norm.add(1e-6).reciprocal_().mul_(max_norm).clamp_max_(1);
  detail::scale_all(stepper_->coalesce(gradients), factor);
  claims.seal_gradients();
  return norm;
}

std::vector<UnusedParameter> DataParallel::unused_parameters() const {
  return stepper_->unused();
}

double DataParallel::loss_scale() const {
  return stepper_->scaler().scale();
}

void DataParallel::verify_replicas(CallSite site) const {
  verify_replicas(GroupAccess::wrap(stepper_->group().shared_from_this()), std::move(site));
}

void DataParallel::verify_replicas(const Group& buffer_group, CallSite site) const {
  std::ignore = stepper_->replica().refresh_buffers();
  detail::require_same_values(stepper_->replica(), stepper_->group(),
                              GroupAccess::state(buffer_group),
                              {.operation = "verify_replicas", .site = std::move(site)});
}

}  // namespace lockstep
