#include <fmt/format.h>

#include <lockstep/classification.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/backlog.h"
#include "metrics/src/class_counts.h"
#include "metrics/src/mistakes.h"
#include "metrics/src/row_scores.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;

void count_predictions(MetricState& state, const ClassificationOptions& options,
                       const at::Tensor& predictions, const at::Tensor& labels) {
  const std::int64_t classes = options.num_classes;
  const Labels truth =
      take_labels(state, labels, predictions.device(), classes, options.ignore_index);
  if (!options.top_k) {
    return count_classes(state, take_predictions(state, predictions, truth, classes), truth);
  }
  const RowScores rows = score_rows(predictions, truth, {.rivals = true});
  flag_nan_scores(state, rows.best, truth.counts);
  count_classes(state, rows.best_class, truth);
  state.add("in_top_k", rows.rivals.lt(*options.top_k).logical_and_(truth.counts).sum());
}

void count_confusions(MetricState& state, const ConfusionMatrixOptions& options,
                      const at::Tensor& predictions, const at::Tensor& labels) {
  const std::int64_t classes = options.num_classes;
  const Labels truth =
      take_labels(state, labels, predictions.device(), classes, options.ignore_index);
  const at::Tensor cells =
      take_predictions(state, predictions, truth, classes).add(truth.classes, classes);
  state.accumulator("counts", cells.device())
      .view(-1)
      .scatter_add_(0, cells.reshape(-1), truth.counts.reshape(-1).to(at::kLong));
}

}  // namespace

Classification::Classification(const ClassificationOptions& options)
    : Metric("Classification",
             fmt::format("num_classes {}, ignore_index {}, top_k {}", options.num_classes,
                         describe_option(options.ignore_index), describe_option(options.top_k))),
      options_(options) {
  // With one class, a binary model's single logit would always be right.
  require_option("Classification", "num_classes", options.num_classes, 2, kMostClasses);
  require_option("Classification", "top_k", options.top_k.value_or(1), 1, options.num_classes);
  declare_class_counts(state(), options.num_classes);
  state().declare("in_top_k", Merge::sum, at::kLong);
  declare_mistakes(state());
}

void Classification::update(const at::Tensor& predictions, const at::Tensor& labels) {
  const std::int64_t classes = options_.num_classes;
  require_predictions(state(), predictions, labels, classes);
  if (options_.top_k && !predictions.is_floating_point()) {
    state().refuse(fmt::format("expected scores for top_k, got the classes {}. Pass the logits.",
                               describe_tensor(predictions)));
  }
  if (labels.numel() == 0) return;
  look_for_one_hot_rows(state(), predictions, labels, classes);
  score_soon(state(), predictions, labels, /*least_dims=*/1,
             with_options(count_predictions, options_));
}

ClassificationResult Classification::finish(const Totals& totals) const {
  refuse_one_hot_rows("Classification", totals);
  ClassSummary summary = summarize_classes(totals);
  ClassificationResult result;
  result.samples = summary.micro.support;
  result.accuracy = ratio(summary.micro.correct, result.samples);
  result.top_k_accuracy = options_.top_k
                              ? ratio(totals.at("in_top_k").item<std::int64_t>(), result.samples)
                              : kUndefined;
  result.micro = {summary.micro.precision, summary.micro.recall, summary.micro.f1};
  result.macro = summary.macro;
  result.weighted = summary.weighted;
  result.per_class = std::move(summary.per_class);

  result.add("samples", result.samples).add("accuracy", result.accuracy);
  if (options_.top_k) result.add("top_k_accuracy", result.top_k_accuracy);
  report_scores(result, "micro_", result.micro);
  report_scores(result, "macro_", result.macro);
  report_scores(result, "weighted_", result.weighted);
  report_classes(result.set_rows("class", numbered(result.per_class.size())), result.per_class);
  return result;
}

ConfusionMatrix::ConfusionMatrix(const ConfusionMatrixOptions& options)
    : Metric("ConfusionMatrix", fmt::format("num_classes {}, ignore_index {}", options.num_classes,
                                            describe_option(options.ignore_index))),
      options_(options) {
  constexpr std::int64_t kMostMatrixClasses = 4096;
  require_option("ConfusionMatrix", "num_classes", options.num_classes, 2, kMostMatrixClasses);
  state().declare("counts", Merge::sum, at::kLong, {options.num_classes, options.num_classes});
  declare_mistakes(state());
}

void ConfusionMatrix::update(const at::Tensor& predictions, const at::Tensor& labels) {
  const std::int64_t classes = options_.num_classes;
  require_predictions(state(), predictions, labels, classes);
  if (labels.numel() == 0) return;
  look_for_one_hot_rows(state(), predictions, labels, classes);
  score_soon(state(), predictions, labels, /*least_dims=*/1,
             with_options(count_confusions, options_));
}

ConfusionMatrixResult ConfusionMatrix::finish(const Totals& totals) const {
  refuse_one_hot_rows("ConfusionMatrix", totals);
  ConfusionMatrixResult result;
  result.counts = totals.at("counts");
  result.samples = result.counts.sum().item<std::int64_t>();
  result.add("samples", result.samples).set_rows("label", numbered(options_.num_classes));
  for (std::int64_t i = 0; i < options_.num_classes; ++i) {
    const at::Tensor predicted = result.counts.select(1, i).contiguous();
    const auto counts = elements<std::int64_t>(predicted);
    result.add_column(fmt::format("as_{}", i), std::vector(counts.begin(), counts.end()));
  }
  return result;
}

}  // namespace lockstep
