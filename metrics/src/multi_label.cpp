#include <cmath>

#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <lockstep/multi_label.h>

#include "comm/internal/errors.h"
#include "metrics/src/backlog.h"
#include "metrics/src/class_counts.h"
#include "metrics/src/probabilities.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;

/// The entries of the state "tally".
enum Tally : std::uint8_t {
  kSamples,
  kExactSamples,
  kScoredSamples,
  kLabels,
  kWrongLabels,
  kTallies
};

/// Where `[rows, classes]` predictions name a class.
at::Tensor predicted_classes(MetricState& state, const MultiLabelOptions& options,
                             const at::Tensor& predictions, const at::Tensor& counts) {
  if (!predictions.is_floating_point()) {
    const at::Tensor is_one = predictions.eq(1);
    state.flag(predictions.ne(0).logical_xor_(is_one).logical_and_(counts), predictions,
               "integer predictions of 0 or 1", "Pass a flag or a score for each class.");
    return is_one.logical_and(counts);
  }
  take_probabilities_or_logits(state, predictions, counts, options.probabilities);
  const double least = options.threshold;
  if (options.probabilities) return predictions.ge(least).logical_and_(counts);
  // By the very probabilities of ClassRanking, so that its best thresholds hold here.
  return probabilities_of_logits(predictions).ge(least).logical_and_(counts);
}

void count_label_rows(MetricState& state, const at::Tensor& predicted, const Labels& labels) {
  const at::Tensor truth = labels.classes.to(at::kBool);
  const at::Tensor kinds = at::stack({truth, predicted, truth.logical_and(predicted)});
  state.add("counts", kinds.sum(1));

  // A sample's scores are its correct classes over three numbers. Kept by those numbers, their sums
  // are integers, which do not depend on the order of the samples.
  const at::Tensor of_samples = kinds.sum(2);
  const at::Tensor correct = of_samples[kCorrect];
  const at::Tensor both = of_samples[kSupport].add(of_samples[kPredicted]);
  state.accumulator("correct_by_divisor", truth.device())
      .scatter_add_(1, at::stack({of_samples[kPredicted], of_samples[kSupport], both}),
                    at::stack({correct, correct, correct.mul(2)}));

  const at::Tensor known = labels.counts.sum(1);
  const at::Tensor wrong = both.sub(correct, 2);
  const at::Tensor is_sample = known.gt(0);
  state.add("tally", at::stack({is_sample.sum(), wrong.eq(0).logical_and_(is_sample).sum(),
                                both.gt(0).sum(), known.sum(), wrong.sum()}));
}

void count_labels(MetricState& state, const MultiLabelOptions& options,
                  const at::Tensor& predictions, const at::Tensor& labels) {
  for_each_row_tile(predictions, labels, [&](const at::Tensor& tile, const at::Tensor& own) {
    const Labels truth = take_flags(state, own, tile.device(), options.ignore_index);
    count_label_rows(state, predicted_classes(state, options, tile, truth.counts), truth);
  });
}

}  // namespace

MultiLabel::MultiLabel(const MultiLabelOptions& options)
    : Metric("MultiLabel",
             fmt::format("num_classes {}, threshold {}, probabilities {}, ignore_index {}",
                         options.num_classes, options.threshold, options.probabilities,
                         describe_option(options.ignore_index))),
      options_(options) {
  require_option("MultiLabel", "num_classes", options.num_classes, 1, kMostClasses);
  if (!(options.threshold >= 0 && options.threshold <= 1)) {
    throw_locally("MultiLabel", fmt::format("expected a threshold from 0 to 1, got {}. Give it as "
                                            "a probability, for logits too.",
                                            options.threshold));
  }
  declare_class_counts(state(), options.num_classes);
  declare_logit_check(state());
  state().declare("correct_by_divisor", Merge::sum, at::kLong, {3, 2 * options.num_classes + 1});
  state().declare("tally", Merge::sum, at::kLong, {kTallies});
}

void MultiLabel::update(const at::Tensor& predictions, const at::Tensor& labels) {
  require_one_for_each_class(state(), predictions, labels, options_.num_classes);
  score_soon(state(), predictions, labels, /*least_dims=*/2, with_options(count_labels, options_));
}

MultiLabelResult MultiLabel::finish(const Totals& totals) const {
  warn_unless_logits("MultiLabel", totals, "Set the option `probabilities`.");
  const auto tally = elements<std::int64_t>(totals.at("tally"));
  const auto correct = totals.at("correct_by_divisor").accessor<std::int64_t, 2>();
  const auto mean_over_samples = [&](int score) {
    double sum = 0;
    for (std::int64_t divisor = 1; divisor < correct.size(1); ++divisor)
      sum += ratio(correct[score][divisor], divisor);
    return ratio(sum, tally[kScoredSamples]);
  };
  ClassSummary summary = summarize_classes(totals);
  MultiLabelResult result;
  result.samples = tally[kSamples];
  result.subset_accuracy = ratio(tally[kExactSamples], result.samples);
  result.hamming_loss = ratio(tally[kWrongLabels], tally[kLabels]);
  result.micro = {summary.micro.precision, summary.micro.recall, summary.micro.f1};
  result.macro = summary.macro;
  result.weighted = summary.weighted;
  result.per_sample = {mean_over_samples(0), mean_over_samples(1), mean_over_samples(2)};
  result.per_class = std::move(summary.per_class);

  result.add("samples", result.samples)
      .add("subset_accuracy", result.subset_accuracy)
      .add("hamming_loss", result.hamming_loss);
  report_scores(result, "micro_", result.micro);
  report_scores(result, "macro_", result.macro);
  report_scores(result, "weighted_", result.weighted);
  report_scores(result, "per_sample_", result.per_sample);
  report_classes(result.set_rows("class", numbered(result.per_class.size())), result.per_class);
  return result;
}

}  // namespace lockstep
