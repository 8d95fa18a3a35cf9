#include <algorithm>
#include <cmath>

#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <lockstep/regression.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/backlog.h"
#include "metrics/src/inputs.h"
#include "metrics/src/metric_state_impl.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;

constexpr std::int64_t kMostOutputs = std::int64_t{1} << 31;

/// What is kept of some targets. `kSpread` is the sum of their squared distances from their mean,
/// which plain sums of squares would lose to cancellation.
enum Moment : std::uint8_t { kCount, kMean, kSpread, kMoments };

/// The moments of several `rows` together, as one row. Distances are from the first, here and in
/// `add_moments`, so that equal targets have no spread at all.
at::Tensor pool_moments(const at::Tensor& rows) {
  const at::Tensor counts = rows.select(1, kCount);
  const at::Tensor means = rows.select(1, kMean);
  const at::Tensor spreads = rows.select(1, kSpread);
  const at::Tensor count = counts.sum(0);
  const at::Tensor offsets = means.sub(means[0]);
  const at::Tensor offset = offsets.mul(counts).sum(0).div_(count);
  const at::Tensor spread = offsets.sub(offset).square_().mul_(counts).add_(spreads).sum(0);
  return at::stack({count, offset.add(means[0]), spread}).unsqueeze(0);
}

/// Keeps one row for each device.
void add_moments(MetricState& state, const at::Tensor& targets) {
  const at::Tensor offsets = targets.sub(targets[0]);
  const at::Tensor offset = offsets.mean(0);
  const at::Tensor spread = offsets.sub_(offset).mul_(offsets).sum(0);
  at::Tensor row =
      at::stack({at::full_like(offset, targets.size(0)), offset.add(targets[0]), spread})
          .unsqueeze(0);
  std::vector<at::Tensor>& parts = parts_of(state, "moments");
  const auto known = std::ranges::find(parts, row.device(), &at::Tensor::device);
  if (known != parts.end()) {
    *known = pool_moments(at::cat({*known, row}));
  } else {
    parts.push_back(std::move(row));
  }
}

void add_errors(MetricState& state, const RegressionOptions& options, const at::Tensor& predictions,
                const at::Tensor& targets) {
  const std::int64_t outputs = options.num_outputs;
  const at::Device device = predictions.is_cpu() ? targets.device() : predictions.device();
  const auto flag_not_finite = [&](const at::Tensor& values, std::string_view expected) {
    state.flag(values.isfinite().logical_not_(), values, expected,
               "Look for a model that has diverged, and leave out missing targets.");
  };
  for_each_row_tile(predictions.reshape({-1, outputs}), targets.reshape({-1, outputs}),
                    [&](const at::Tensor& predicted, const at::Tensor& given) {
                      const at::Tensor truth = send_to(device, at::kDouble, given);
                      const at::Tensor guess = send_to(device, at::kDouble, predicted);
                      const at::Tensor errors = guess.sub(truth).abs_();
                      const at::Tensor total = errors.sum(0);
                      if (may_be_non_finite(total)) {
                        flag_not_finite(truth, "finite targets");
                        flag_not_finite(guess, "finite predictions");
                      }
                      state.add("absolute_errors", total);
                      state.add("max_error", errors.amax(0));
                      state.add("squared_errors", errors.mul_(errors).sum(0));
                      add_moments(state, truth);
                    });
}

}  // namespace

Regression::Regression(const RegressionOptions& options)
    : Metric("Regression", fmt::format("num_outputs {}", options.num_outputs)), options_(options) {
  const std::int64_t outputs = options.num_outputs;
  require_option("Regression", "num_outputs", outputs, 1, kMostOutputs);
  state().declare("absolute_errors", Merge::sum, at::kDouble, {outputs});
  state().declare("squared_errors", Merge::sum, at::kDouble, {outputs});
  state().declare("max_error", Merge::max, at::kDouble, {outputs});
  state().declare("moments", Merge::concatenate, at::kDouble, {kMoments, outputs});
}

void Regression::update(const at::Tensor& predictions, const at::Tensor& targets) {
  const std::int64_t outputs = options_.num_outputs;
  require_real(state(), predictions, "predictions");
  require_real(state(), targets, "targets");
  const bool has_outputs = targets.dim() > 0 && targets.size(-1) == outputs;
  if (predictions.sizes() != targets.sizes() ||
      !(has_outputs || (outputs == 1 && targets.dim() < 2))) {
    state().refuse(fmt::format(
        "expected predictions and targets of one shape, [n] or [..., {}], got {} and {}. Set "
        "num_outputs, or flatten them; nothing is broadcast.",
        outputs, describe_tensor(predictions), describe_tensor(targets)));
  }
  score_soon(state(), predictions, targets, /*least_dims=*/outputs > 1 ? 2 : 1,
             with_options(add_errors, options_));
}

RegressionResult Regression::finish(const Totals& totals) const {
  RegressionResult result;
  std::vector<RegressionScores>& outputs = result.per_output;
  outputs.assign(options_.num_outputs,
                 {kUndefined, kUndefined, kUndefined, kUndefined, kUndefined});
  if (const at::Tensor& rows = totals.at("moments"); rows.size(0) > 0) {
    const at::Tensor moments = pool_moments(rows)[0];
    result.samples = moments[kCount][0].item<std::int64_t>();
    const auto spreads = moments.accessor<double, 2>()[kSpread];
    const auto absolute = elements<double>(totals.at("absolute_errors"));
    const auto squared = elements<double>(totals.at("squared_errors"));
    const auto largest = elements<double>(totals.at("max_error"));
    for (std::int64_t i = 0; i < options_.num_outputs; ++i) {
      const double mse = ratio(squared[i], result.samples);
      const double r2 = spreads[i] > 0 ? 1 - squared[i] / spreads[i] : squared[i] == 0 ? 1 : 0;
      outputs[i] = {ratio(absolute[i], result.samples), mse, std::sqrt(mse), largest[i],
                    result.samples > 1 ? r2 : kUndefined};
    }
  }

  result.add("samples", result.samples);
  if (outputs.size() > 1) result.set_rows("output", numbered(outputs.size()));
  using Scores = RegressionScores;
  for (const auto& [name, score] : {std::pair{"mae", &Scores::mae},
                                    {"mse", &Scores::mse},
                                    {"rmse", &Scores::rmse},
                                    {"max_error", &Scores::max_error},
                                    {"r2", &Scores::r2}}) {
    const std::vector<double> values = column(outputs, score);
    result.*score =
        score == &Scores::max_error ? std::ranges::max(values) : mean_of_defined(values);
    result.add(name, result.*score);
    if (outputs.size() > 1) result.add_column(name, values);
  }
  return result;
}

}  // namespace lockstep
