#include "metrics/src/probabilities.h"

#include <fmt/format.h>

#include "comm/internal/text.h"
#include "metrics/src/inputs.h"

namespace lockstep::detail {
namespace {

at::Tensor is_improbable(const at::Tensor& scores, const at::Tensor& counts) {
  const at::Tensor is_outside = scores.lt(0).logical_or_(scores.gt(1));
  return counts.defined() ? is_outside.logical_and_(counts) : is_outside;
}

}  // namespace

void flag_improbable(MetricState& state, const at::Tensor& scores, const at::Tensor& counts) {
  state.flag(is_improbable(scores, counts), scores, "probabilities from 0 to 1",
             "For logits, unset the option `probabilities`.");
}

at::Tensor probabilities_of_logits(const at::Tensor& logits) {
  // ATen's sigmoid rounds the last few elements of a tensor otherwise than the rest.
  return logits.to(at::kDouble).neg().exp_().add_(1).reciprocal_();
}

void declare_logit_check(MetricState& state) {
  state.declare("logits", Merge::sum, at::kLong);
  state.declare("evident_logits", Merge::sum, at::kLong);
}

void count_evident_logits(MetricState& state, const at::Tensor& logits, const at::Tensor& counts) {
  counts.defined() ? state.add("logits", counts.sum()) : state.add("logits", logits.numel());
  state.add("evident_logits", is_improbable(logits, counts).sum());
}

void take_probabilities_or_logits(MetricState& state, const at::Tensor& scores,
                                  const at::Tensor& counts, bool are_probabilities) {
  flag_nan_scores(state, scores, counts);
  if (are_probabilities) return flag_improbable(state, scores, counts);
  count_evident_logits(state, scores, counts);
}

void warn_unless_logits(std::string_view metric, const Totals& totals, std::string_view remedy) {
  const auto logits = totals.at("logits").item<std::int64_t>();
  if (logits == 0 || totals.at("evident_logits").item<std::int64_t>() > 0) return;
  advise(fmt::format(
      "warning: {} took {} scores for logits, but all lie from 0 to 1. If they are probabilities, "
      "the result is wrong. {}",
      metric, logits, remedy));
}

}  // namespace lockstep::detail
