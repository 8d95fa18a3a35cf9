#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <fmt/format.h>

#include <lockstep/classification.h>

#include "metrics/src/backlog.h"
#include "metrics/src/inputs.h"
#include "metrics/src/mistakes.h"
#include "metrics/src/probabilities.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;

constexpr std::int64_t kMostBins = 1'000'000;

/// The probability of the predicted class, as double.
at::Tensor confidence_of(MetricState& state, const at::Tensor& scores, const Labels& labels,
                         bool probabilities) {
  if (!probabilities) {
    // Consumer GPUs are some sixty times slower in double, so there only the sum is.
    const at::Tensor exact = scores.to(
        at::promoteTypes(scores.scalar_type(), scores.is_cpu() ? at::kDouble : at::kFloat));
    const at::Tensor best = exact.amax(1, /*keepdim=*/true);
    at::Tensor confidence = exact.sub(best).exp_().sum(1, false, at::kDouble).reciprocal_();
    state.flag(confidence.isnan().logical_and_(labels.counts), best.squeeze(1),
               "a finite largest logit", "Look for an overflow in half precision.");
    return confidence;
  }
  const auto [least, most] = scores.aminmax(1);
  for (const at::Tensor& end : {least, most}) flag_improbable(state, end, labels.counts);
  return most.to(at::kDouble);
}

void fill_bins(MetricState& state, const CalibrationOptions& options, const at::Tensor& scores,
               const at::Tensor& labels) {
  const std::int64_t classes = scores.size(-1);
  const at::Device device = scores.device();
  const at::Tensor inner_edges =
      at::arange(1, options.num_bins, at::device(device).dtype(at::kDouble))
          .mul_(ratio(1, options.num_bins));
  const Labels truth = take_labels(state, labels, device, classes, options.ignore_index);
  for_each_tile(scores, truth, [&](const at::Tensor& rows, const Labels& tile) {
    const at::Tensor is_correct = take_predictions(state, rows, tile, classes).eq(tile.classes);
    const at::Tensor confidence = confidence_of(state, rows, tile, options.probabilities)
                                      .masked_fill(tile.counts.logical_not(), 0);
    const at::Tensor bins = at::bucketize(confidence, inner_edges);
    const at::Tensor counts = tile.counts.to(at::kLong);
    state.accumulator("samples", device).scatter_add_(0, bins, counts);
    state.accumulator("correct", device).scatter_add_(0, bins, counts.mul(is_correct));
    state.accumulator("confidence", device).scatter_add_(0, bins, confidence);
  });
}

}  // namespace

Calibration::Calibration(const CalibrationOptions& options)
    : Metric("Calibration",
             fmt::format("num_bins {}, probabilities {}, ignore_index {}", options.num_bins,
                         options.probabilities, describe_option(options.ignore_index))),
      options_(options) {
  require_option("Calibration", "num_bins", options.num_bins, 1, kMostBins);
  state().declare("samples", Merge::sum, at::kLong, {options.num_bins});
  state().declare("correct", Merge::sum, at::kLong, {options.num_bins});
  state().declare("confidence", Merge::sum, at::kDouble, {options.num_bins});
  declare_mistakes(state());
}

void Calibration::update(const at::Tensor& scores, const at::Tensor& labels) {
  require_scores(state(), scores, labels);
  if (!options_.probabilities) look_for_probabilities(state(), scores);
  score_soon(state(), scores, labels, /*least_dims=*/1, with_options(fill_bins, options_));
}

CalibrationResult Calibration::finish(const Totals& totals) const {
  refuse_probabilities("Calibration", totals, "Set the option `probabilities`.");
  using Bin = CalibrationResult::Bin;
  const auto samples = elements<std::int64_t>(totals.at("samples"));
  const auto correct = elements<std::int64_t>(totals.at("correct"));
  const auto confidence = elements<double>(totals.at("confidence"));
  CalibrationResult result;
  result.maximum_error = kUndefined;
  double gaps = 0;
  std::vector<std::string> ranges;
  for (std::size_t i = 0; i < samples.size(); ++i) {
    const Bin bin{samples[i], ratio(confidence[i], samples[i]), ratio(correct[i], samples[i])};
    result.per_bin.push_back(bin);
    result.samples += bin.samples;
    result.maximum_error = std::fmax(result.maximum_error, std::abs(bin.confidence - bin.accuracy));
    gaps += std::abs(confidence[i] - static_cast<double>(correct[i]));
    ranges.push_back(
        fmt::format("{:.4g} to {:.4g}", ratio(i, samples.size()), ratio(i + 1, samples.size())));
  }
  result.expected_error = ratio(gaps, result.samples);

  result.add("samples", result.samples)
      .add("expected_error", result.expected_error)
      .add("maximum_error", result.maximum_error)
      .set_rows("bin", std::move(ranges))
      .add_column("samples", column(result.per_bin, &Bin::samples))
      .add_column("confidence", column(result.per_bin, &Bin::confidence))
      .add_column("accuracy", column(result.per_bin, &Bin::accuracy));
  return result;
}

}  // namespace lockstep
