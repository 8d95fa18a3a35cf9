#include "sharding/src/reducer/step_weights.h"

#include <cmath>

#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

namespace lockstep::detail {

void check_weight(double weight, CollectiveCall& call) {
  if (std::isfinite(weight) && weight >= 0) return;
  call.set_error(fmt::format(
      "expected a weight of 0 or more, got {}. Pass the number of rows or tokens in the loss.",
      weight));
}

void StepWeights::raise_reference(double total_excess) {
  if (total_excess == 0) return;
  reference_ = total_excess;
  if (!any()) total_ = unit_ = total_excess;
}

void StepWeights::add_on_device(CheckedGroup& group, const CollectiveCall& call,
                                const PassRequest& request, at::Device device) {
  own_on_device_ = request.weight_tensor
                       ? request.weight_tensor->detach().reshape({}).to(at::kDouble)
                       : at::full({}, request.weight, at::device(device).dtype(at::kDouble));
  total_on_device_ = own_on_device_.clone();
  all_reduce(group, call.with_op(Reduce::sum), total_on_device_);
  total_ = unit_ = 1;
}

void StepWeights::use_term_shares(const TermTotals& all) {
  uses_term_shares_ = true;
  if (all.with_terms > 0) total_ = unit_ = 1;
}

PassScale StepWeights::add_pass(const PassRequest& request, double loss_scale, bool exchanges) {
  // What the other ranks' layers send to a filler's is of no use.
  const bool keeps_others = exchanges && !request.is_filler;
  if (uses_term_shares_) {
    const at::Tensor seed = request.terms.scale_graph();
    part_of_batch_ = request.terms.part_of_batch();
    return {.seed = loss_scale == 1 ? seed : seed.mul(loss_scale),
            .has_zero_weight = !request.terms.has_terms() && !keeps_others};
  }
  if (own_on_device_.defined()) {
    const at::Tensor is_weightless = own_on_device_.eq(0);
    const at::Tensor seed =
        request.is_summed ? total_on_device_.reciprocal() : own_on_device_.div(total_on_device_);
    PassScale scale{.seed = seed.masked_fill_(is_weightless, 0)};
    if (keeps_others) return scale;
    if (request.weight_tensor) scale.has_zero_weight_on_device = is_weightless;
    scale.has_zero_weight = !request.weight_tensor && request.weight == 0;
    return scale;
  }
  own_ += request.weight;
  const double reference = exchanges ? reference_ : std::max(reference_, request.weight);
  const double share = request.is_summed ? 1 : request.weight;
  // A loss without weight adds nothing, even if it is NaN.
  return {.seed = at::scalar_tensor(request.weight == 0 ? 0 : loss_scale * share / reference,
                                    at::kDouble),
          .factor = any() ? reference / unit_ : 1,
          .has_zero_weight = request.weight == 0 && !keeps_others};
}

void StepWeights::add_loss(const PassRequest& request) {
  at::Tensor term = request.loss->detach().reshape({}).to(at::kDouble, false, /*copy=*/true);
  if (uses_term_shares_) {
    if (!request.terms.has_terms()) return;
    term = request.terms.part_of(term);
  } else if (own_on_device_.defined()) {
    if (!request.is_summed) term.mul_(own_on_device_);
    term.masked_fill_(own_on_device_.eq(0), 0);
  } else if (request.weight == 0) {
    return;
  } else if (!request.is_summed) {
    term.mul_(request.weight);
  }
  weighted_losses_ = weighted_losses_.defined() ? weighted_losses_.add(term) : term;
}

void StepWeights::add_up(CheckedGroup& group, const CollectiveCall& call) {
  if (uses_term_shares_) return;
  const at::Tensor total = at::scalar_tensor(own_, at::kDouble);
  all_reduce(group, call.with_op(Reduce::sum), total);
  total_ = total.item<double>();
}

double StepWeights::total() const {
  return total_on_device_.defined() || uses_term_shares_ ? NAN : total_;
}

at::Tensor StepWeights::own_share() const {
  if (part_of_batch_.defined()) return part_of_batch_;
  return own_on_device_.defined() ? own_on_device_.div(total_on_device_).nan_to_num_()
                                  : at::scalar_tensor(any() ? own_ / total_ : 0, at::kDouble);
}

at::Tensor StepWeights::mean_loss(CheckedGroup& group, const CollectiveCall& call,
                                  at::Device device) const {
  const at::Tensor sum = weighted_losses_.defined()
                             ? weighted_losses_.to(device)
                             : at::zeros({}, at::device(device).dtype(at::kDouble));
  all_reduce(group, call.with_op(Reduce::sum), sum);
  return total_on_device_.defined() ? sum.div(total_on_device_) : sum.div(total_);
}

}  // namespace lockstep::detail
