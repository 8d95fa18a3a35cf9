#pragma once

#include <string_view>

#include <lockstep/metric.h>

// Two mistakes give valid input and a wrong score: probabilities for logits, and one-hot rows for
// classes. Both show as rows that lie from 0 to 1 and add up to 1. A metric looks at the first rows
// of each rank, so later updates cost nothing, and is refused if all of those are such.

namespace lockstep::detail {

/// The state for the calls below.
void declare_mistakes(MetricState& state);

/// For logits, with the classes last.
void look_for_probabilities(MetricState& state, const at::Tensor& logits);
/// For any predictions that `require_predictions` has accepted.
void look_for_one_hot_rows(MetricState& state, const at::Tensor& predictions,
                           const at::Tensor& labels, std::int64_t num_classes, int class_dim = -1);

/// These throw if the mistake is certain.
void refuse_probabilities(std::string_view metric, const Totals& totals, std::string_view remedy);
void refuse_one_hot_rows(std::string_view metric, const Totals& totals, int class_dim = -1);

}  // namespace lockstep::detail
