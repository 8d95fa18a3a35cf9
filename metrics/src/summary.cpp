#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>

#include <lockstep/summary.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/backlog.h"
#include "metrics/src/inputs.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;

void add_weighted(MetricState& state, const at::Tensor& values, const at::Tensor& weights) {
  constexpr double kUnbounded = std::numeric_limits<double>::infinity();
  const at::Device device = values.is_cpu() ? weights.device() : values.device();
  const at::Tensor value = send_to(device, at::kDouble, values);
  const at::Tensor weight = send_to(device, at::kDouble, weights);
  const at::Tensor is_left_out = weight.eq(0);
  const at::Tensor kept = value.masked_fill(is_left_out, 0);
  state.flag(weight.ge(0).logical_and_(weight.lt(kUnbounded)).logical_not_(), weight,
             "finite weights of 0 or more", "Correct the weights.");
  state.flag(kept.isnan(), kept, "values that are numbers",
             "Look for a model that has diverged, or give the mean of nothing the weight 0.");
  state.add("sum", kept.mul(weight).sum());
  state.add("weight", weight.sum());
  state.add("min", value.masked_fill(is_left_out, kUnbounded).min());
  state.add("max", value.masked_fill(is_left_out, -kUnbounded).max());
}

}  // namespace

Summary::Summary() : Metric("Summary") {
  state().declare("sum", Merge::sum, at::kDouble);
  state().declare("weight", Merge::sum, at::kDouble);
  state().declare("min", Merge::min, at::kDouble);
  state().declare("max", Merge::max, at::kDouble);
}

void Summary::update(double value, double weight) {
  update(at::scalar_tensor(value, at::kDouble), weight);
}

void Summary::update(const at::Tensor& values, double weight) {
  require_real(state(), values, "values");
  update(values, at::scalar_tensor(weight, at::device(values.device()).dtype(at::kDouble)));
}

void Summary::update(const at::Tensor& values, const at::Tensor& weights) {
  require_real(state(), values, "values");
  require_real(state(), weights, "weights");
  if (weights.dim() > 0 && weights.sizes() != values.sizes()) {
    state().refuse(fmt::format(
        "expected one weight, or one for each of the values {}, got {}. Expand the weights.",
        describe_tensor(values), describe_tensor(weights)));
  }
  score_soon(state(), values.reshape(-1), weights.expand(values.sizes()).reshape(-1),
             /*least_dims=*/1, add_weighted);
}

SummaryResult Summary::finish(const Totals& totals) const {
  SummaryResult result;
  result.weight = totals.at("weight").item<double>();
  const auto total = [&](const char* name) {
    return result.weight > 0 ? totals.at(name).item<double>() : kUndefined;
  };
  result.sum = total("sum");
  result.mean = ratio(result.sum, result.weight);
  result.min = total("min");
  result.max = total("max");
  result.add("mean", result.mean)
      .add("sum", result.sum)
      .add("min", result.min)
      .add("max", result.max)
      .add("weight", result.weight);
  return result;
}

}  // namespace lockstep
