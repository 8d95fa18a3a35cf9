#include "metrics/src/class_counts.h"

#include "metrics/src/scoring.h"

namespace lockstep::detail {
namespace {

ClassScores score(std::int64_t support, std::int64_t predicted, std::int64_t correct) {
  const auto share = [&](std::int64_t whole) {
    return whole == 0 && support + predicted > 0 ? 0 : ratio(correct, whole);
  };
  return {{share(predicted), share(support), ratio(2 * correct, support + predicted)},
          support,
          predicted,
          correct};
}

F1Scores average(const std::vector<ClassScores>& classes, bool by_support) {
  F1Scores sum;
  double total = 0;
  bool has_data = false;
  for (const ClassScores& scores : classes) {
    if (std::isnan(scores.f1)) continue;
    const double weight = by_support ? static_cast<double>(scores.support) : 1;
    sum = {sum.precision + weight * scores.precision, sum.recall + weight * scores.recall,
           sum.f1 + weight * scores.f1};
    total += weight;
    has_data = true;
  }
  // Predictions without any truth are all wrong.
  if (has_data && total == 0) return {0, 0, 0};
  return {ratio(sum.precision, total), ratio(sum.recall, total), ratio(sum.f1, total)};
}

}  // namespace

void declare_class_counts(MetricState& state, std::int64_t num_classes) {
  state.declare("counts", Merge::sum, at::kLong, {kCountRows, num_classes});
}

void count_classes(MetricState& state, const at::Tensor& predicted, const Labels& labels) {
  // Not by bincount, which waits for a GPU to learn the size of its result.
  const at::Tensor counts = state.accumulator("counts", predicted.device());
  const at::Tensor truth = labels.classes.reshape(-1);
  const at::Tensor guess = predicted.reshape(-1);
  const at::Tensor weights = labels.counts.reshape(-1).to(at::kLong);
  counts.select(0, kSupport).scatter_add_(0, truth, weights);
  counts.select(0, kPredicted).scatter_add_(0, guess, weights);
  counts.select(0, kCorrect).scatter_add_(0, truth, weights.mul_(truth.eq(guess)));
}

ClassSummary summarize_classes(const Totals& totals) {
  const at::Tensor& tensor = totals.at("counts");
  const auto counts = tensor.accessor<std::int64_t, 2>();
  ClassSummary summary;
  ClassScores all;
  for (std::int64_t i = 0; i < counts.size(1); ++i) {
    summary.per_class.push_back(
        score(counts[kSupport][i], counts[kPredicted][i], counts[kCorrect][i]));
    all.support += counts[kSupport][i];
    all.predicted += counts[kPredicted][i];
    all.correct += counts[kCorrect][i];
  }
  summary.micro = score(all.support, all.predicted, all.correct);
  summary.macro = average(summary.per_class, /*by_support=*/false);
  summary.weighted = average(summary.per_class, /*by_support=*/true);
  return summary;
}

void report_scores(Report& report, const std::string& prefix, const F1Scores& scores) {
  report.add(prefix + "precision", scores.precision)
      .add(prefix + "recall", scores.recall)
      .add(prefix + "f1", scores.f1);
}

void report_classes(Report& report, const std::vector<ClassScores>& classes) {
  report.add_column("precision", column(classes, &ClassScores::precision))
      .add_column("recall", column(classes, &ClassScores::recall))
      .add_column("f1", column(classes, &ClassScores::f1))
      .add_column("support", column(classes, &ClassScores::support))
      .add_column("predicted", column(classes, &ClassScores::predicted))
      .add_column("correct", column(classes, &ClassScores::correct));
}

}  // namespace lockstep::detail
