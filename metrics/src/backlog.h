#pragma once

#include <functional>

#include <lockstep/metric.h>

// Note [Backlog]
// Scoring a batch takes dozens of operators, whose launches cost far more than their work on a few
// rows. So a metric checks a small batch's shapes at once, copies it into its *backlog*, and scores
// many batches together when the backlog is full or the state is read. No result depends, but for
// rounding, on where one batch ends and the next begins, and bad values are only reported by
// `compute` in any case.

namespace lockstep::detail {

/// Adds a batch to the state. It must not refer to its metric, which may be copied or moved.
using Scorer = std::function<void(MetricState&, const at::Tensor&, const at::Tensor&)>;

struct Backlog {
  Scorer score{};
  /// Room for the two inputs of some batches, of which the first `rows` are filled.
  at::Tensor predictions{};
  at::Tensor labels{};
  std::int64_t rows = 0;
};

/// Copies a batch into the backlog, if it is small and `labels` has at least `least_dims`
/// dimensions, of which the first counts samples. Otherwise it scores the backlog and the batch.
void score_soon(MetricState& state, const at::Tensor& predictions, const at::Tensor& labels,
                int least_dims, const Scorer& score);

/// Makes a `Scorer` of a function that also takes a metric's options.
template <class Options>
Scorer with_options(void (*score)(MetricState&, const Options&, const at::Tensor&,
                                  const at::Tensor&),
                    const Options& options) {
  return [score, options](MetricState& state, const at::Tensor& predictions,
                          const at::Tensor& labels) { score(state, options, predictions, labels); };
}

/// Call it before reading the state.
void score_backlog(const MetricState& state);

}  // namespace lockstep::detail
