#pragma once

#include <lockstep/metric.h>

namespace lockstep {

struct SummaryResult : Report {
  /// Σ weight · value / Σ weight.
  double mean{};
  /// Σ weight · value.
  double sum{};
  double min{};
  double max{};
  /// Σ weight.
  double weight{};
};

/// The weighted mean, sum, minimum and maximum of losses, errors or any other values.
///
/// Weights are finite and not negative. A value of weight 0 is left out, even if it is NaN, as the
/// mean loss of an empty batch is. Any other NaN is an error.
class LOCKSTEP_API Summary : public Metric<SummaryResult> {
 public:
  Summary();

  /// Gives each element of `values` the same weight: `update(mean_loss, rows)`.
  void update(const at::Tensor& values, double weight = 1);
  /// `weights` has the shape of `values`, or no dimensions.
  void update(const at::Tensor& values, const at::Tensor& weights);
  void update(double value, double weight = 1);

 private:
  [[nodiscard]] SummaryResult finish(const Totals& totals) const override;
};

}  // namespace lockstep
