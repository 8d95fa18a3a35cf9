#include "metrics/src/mistakes.h"

#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "metrics/src/metric_state_impl.h"

namespace lockstep::detail {
namespace {

constexpr std::int64_t kRowsToSee = 32;
/// Fewer integers could be one-hot by chance.
constexpr std::int64_t kFewestIntegers = 16;

bool has_seen_enough(MetricState& state) {
  return state.accumulator("rows_seen", at::kCPU).item<std::int64_t>() >= kRowsToSee;
}

/// Adds to the counts of the values in rows that are no padding, and of those in distributions.
void count_distributions(MetricState& state, at::Tensor rows) {
  if (rows.numel() == 0) return;
  std::int64_t room = kRowsToSee;
  for (std::int64_t dim = rows.dim() - 2; dim >= 0; --dim) {
    rows = rows.slice(dim, 0, room);
    room /= rows.size(dim);
  }
  rows = rows.detach().to(at::kFloat);
  // Wide enough for a softmax in bfloat16.
  const at::Tensor adds_up = rows.sum(-1).sub_(1).abs_().lt(0.01);
  const at::Tensor counts =
      at::stack({rows.ne(0).any(-1).sum(), adds_up.logical_and_(rows.amin(-1).ge(0)).sum()});
  state.add("distributions", counts.mul_(rows.size(-1)));
  state.add("rows_seen", rows.numel() / rows.size(-1));
}

/// The number of values seen, if all their rows were distributions, and else 0.
std::int64_t values_in_distributions(const Totals& totals) {
  const auto counts = totals.at("distributions").accessor<std::int64_t, 1>();
  return counts[0] == counts[1] ? counts[0] : 0;
}

}  // namespace

void declare_mistakes(MetricState& state) {
  declare_evidence(state, "rows_seen", {});
  declare_evidence(state, "distributions", {2});
}

void look_for_probabilities(MetricState& state, const at::Tensor& logits) {
  if (!has_seen_enough(state)) count_distributions(state, logits);
}

void look_for_one_hot_rows(MetricState& state, const at::Tensor& predictions,
                           const at::Tensor& labels, std::int64_t num_classes, int class_dim) {
  if (predictions.is_floating_point() || labels.dim() < 2 ||
      labels.size(class_dim) != num_classes || has_seen_enough(state)) {
    return;
  }
  for (const at::Tensor& side : {predictions, labels})
    count_distributions(state, side.movedim(class_dim, -1));
}

void refuse_probabilities(std::string_view metric, const Totals& totals, std::string_view remedy) {
  if (values_in_distributions(totals) == 0) return;
  throw_locally(
      fmt::format("{}::compute", metric),
      fmt::format("expected logits, got probabilities: rows from 0 to 1 that add up to 1. {}",
                  remedy));
}

void refuse_one_hot_rows(std::string_view metric, const Totals& totals, int class_dim) {
  if (values_in_distributions(totals) < kFewestIntegers) return;
  throw_locally(
      fmt::format("{}::compute", metric),
      fmt::format("expected classes as the integer predictions and labels, got one-hot rows. Pass "
                  "the argmax({}) of both; if they are classes, flatten() both.",
                  class_dim));
}

}  // namespace lockstep::detail
