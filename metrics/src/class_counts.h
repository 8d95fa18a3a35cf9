#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <lockstep/class_scores.h>
#include <lockstep/metric.h>

#include "metrics/src/inputs.h"

// The state behind precision, recall and IoU: three counts for each class.

namespace lockstep::detail {

inline constexpr std::int64_t kMostClasses = std::int64_t{1} << 31;

/// The rows of the state "counts", whose columns are the classes.
enum CountRow : std::uint8_t { kSupport, kPredicted, kCorrect, kCountRows };

void declare_class_counts(MetricState& state, std::int64_t num_classes);

/// `predicted` is from `take_predictions`.
void count_classes(MetricState& state, const at::Tensor& predicted, const Labels& labels);

struct ClassSummary {
  std::vector<ClassScores> per_class;
  ClassScores micro;
  F1Scores macro;
  F1Scores weighted;
};

ClassSummary summarize_classes(const Totals& totals);

/// Adds "<prefix>precision", "<prefix>recall" and "<prefix>f1".
void report_scores(Report& report, const std::string& prefix, const F1Scores& scores);
/// Adds the columns of a breakdown whose rows are set.
void report_classes(Report& report, const std::vector<ClassScores>& classes);

}  // namespace lockstep::detail
