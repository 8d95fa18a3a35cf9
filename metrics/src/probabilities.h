#pragma once

#include <string_view>

#include <lockstep/metric.h>

// Whether scores are logits or probabilities is an option, and is never guessed. Logits where
// probabilities were promised are an error. The reverse gets a warning, except where mistakes.h
// can prove it.

namespace lockstep::detail {

/// Flags the `scores` that count and are not from 0 to 1. Both tensors have one shape.
void flag_improbable(MetricState& state, const at::Tensor& scores, const at::Tensor& counts);

/// The sigmoid, in double. Equal logits give equal probabilities, wherever they are in a batch.
at::Tensor probabilities_of_logits(const at::Tensor& logits);

/// The state for the calls below.
void declare_logit_check(MetricState& state);

/// Counts those that cannot be probabilities. Without `counts`, all count.
void count_evident_logits(MetricState& state, const at::Tensor& logits, const at::Tensor& counts);

/// Flags NaN, and checks the scores that count against what they are said to be.
void take_probabilities_or_logits(MetricState& state, const at::Tensor& scores,
                                  const at::Tensor& counts, bool are_probabilities);

/// Warns if all that were taken for logits lie from 0 to 1.
void warn_unless_logits(std::string_view metric, const Totals& totals, std::string_view remedy);

}  // namespace lockstep::detail
