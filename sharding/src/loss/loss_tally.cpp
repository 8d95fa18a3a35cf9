#include "sharding/src/loss/loss_tally.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

namespace lockstep::detail {
namespace {

void accumulate(at::Tensor& sum, const at::Tensor& more) {
  sum = sum.defined() ? sum.add(more) : more;
}

}  // namespace

void LossTally::add(const LossPart& part) {
  if (!part.weighted.defined()) return add(LossReader::take_whole(part.loss, part.counts[0]));
  form_.merge(part.form);
  const at::Tensor sums = at::stack({part.weighted, part.counts});
  accumulate(whole_, sums.slice(1, 0, 1));
  if (part.form.terms > 0 && part.form == form_) accumulate(terms_, sums.slice(1, 1));
  if (!part.rest.defined()) return;
  // A loss that is NaN, since one of its terms has no targets, tells nothing of the rest.
  accumulate(rest_, at::stack({part.rest.nan_to_num(), part.rest.isfinite()}).view({2, 1}));
}

LossTally::Result LossTally::compute(CheckedGroup& group, const CollectiveCall& call,
                                     at::Device device) const {
  LossForm form = form_;
  form.agree(group, call);
  const auto or_zeros = [&](const at::Tensor& sums, std::int64_t width) {
    return sums.defined() ? sums.to(device)
                          : at::zeros({2, width}, at::device(device).dtype(at::kDouble));
  };
  const at::Tensor sums = form.terms == 0
                              ? or_zeros(whole_, 1).clone()
                              : at::cat({or_zeros(rest_, 1), or_zeros(terms_, form.terms)}, 1);
  all_reduce(group, call.with_op(Reduce::sum), sums);
  form.exempt_sums(sums[1]);
  const at::Tensor means = sums[0].div(sums[1]);
  if (form.terms < 2) return {means[form.terms], form.terms > 0};
  return {means.masked_fill_(sums[1].eq(0), 0).sum(), true};
}

}  // namespace lockstep::detail
