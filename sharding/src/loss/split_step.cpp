#include "sharding/src/loss/split_step.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "sharding/src/loss/term_shares.h"
#include "sharding/src/tensors/gradient_math.h"

namespace lockstep::detail {

SplitStep::SplitStep(CheckedGroup& group, CollectiveCall call, const LossPart& first)
    : group_(group.shared_from_this()), call_(std::move(call)), form_(first.form) {
  form_.agree(group, call_);
  totals_ = at::zeros({1 + form_.terms}, first.counts.options());
  unmatched_ = at::zeros({1}, first.counts.options());
  count(first);
}

void SplitStep::count(const LossPart& later) {
  if (later.form == form_) {
    totals_.add_(later.counts);
  } else if (!later.form.is_constant()) {
    unmatched_.add_(later.counts[0]);
  }
}

void SplitStep::plan(const std::optional<at::Tensor>& uncounted) {
  const at::Tensor sums = at::cat({totals_, uncounted ? unmatched_.add(*uncounted) : unmatched_});
  all_reduce(*group_, call_.with_op(Reduce::sum), sums);
  const at::Tensor counted = sums.slice(0, 0, -1);
  const at::Tensor default_total = sums[0].add(sums[-1]);
  // Each term is taken to have as many targets for each default count as it had so far.
  const at::Tensor estimate = counted.mul(default_total.div(sums[0]).nan_to_num_(1, 1));
  totals_ = at::where(estimate.gt(0), estimate, default_total.clamp_min(1));
  form_.exempt_sums(totals_);
  if (uncounted && form_.terms == 1 && form_.sums == 0) scaled_ = at::zeros({}, sums.options());
}

at::Tensor SplitStep::scale(const LossPart& part) {
  tally_.add(part);
  if (part.form.is_constant()) return part.loss.mul(0);
  if (part.form != form_ || form_.terms == 0) {
    const at::Tensor share = part.counts[0].div(totals_[0]);
    if (scaled_.defined()) scaled_.add_(share.mul(totals_[1]));
    return part.loss.mul(share.to(part.loss.scalar_type()));
  }
  if (scaled_.defined()) scaled_.add_(part.counts[1]);
  const at::Tensor quotients = part.counts.div(totals_);
  std::vector<Amount> shares;
  for (std::int64_t term = 1; term <= form_.terms; ++term)
    shares.push_back(Amount::of(quotients[term]));
  return part.loss.mul(scale_terms(part.terms, shares).to(part.loss.scalar_type()));
}

LossTally::Result SplitStep::finish(const std::vector<at::Tensor>& gradients) {
  if (scaled_.defined()) {
    const c10::NoGradGuard no_grad;
    all_reduce(*group_, call_.with_op(Reduce::sum), scaled_);
    const at::Tensor correction = totals_[1].div(scaled_).nan_to_num_(1, 1);
    // A factor in the gradients' own type lets a GPU scale them all in a few launches.
    const bool has_double =
        std::ranges::count(gradients, at::kDouble, &at::Tensor::scalar_type) > 0;
    if (!correction.is_cpu() || std::abs(correction.item<double>() - 1) > 1e-15)
      scale_all(gradients, correction.to(has_double ? at::kDouble : at::kFloat));
  }
  return tally_.compute(*group_, call_, totals_.device());
}

}  // namespace lockstep::detail
