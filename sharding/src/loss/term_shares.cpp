#include "sharding/src/loss/term_shares.h"

#include <cmath>

#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace lockstep::detail {
namespace {

using torch::autograd::variable_list;

at::Tensor as_tensor(const Amount& amount) {
  return amount.on_device.defined() ? amount.on_device
                                    : at::scalar_tensor(amount.on_host, at::kDouble);
}

/// A share of 0 gives zeros even of NaN, which the mean of nothing is.
at::Tensor times_share(const at::Tensor& value, const Amount& share) {
  if (!share.on_device.defined())
    return share.on_host == 0 ? at::zeros_like(value) : value.mul(share.on_host);
  return value.mul(share.on_device).masked_fill_(share.on_device.eq(0), 0).to(value.scalar_type());
}

/// Collective. Each of `counts` over its sum on all ranks, which have `length` of them, or none.
std::vector<Amount> share_on_host(CheckedGroup& group, const CollectiveCall& call,
                                  std::vector<Amount> counts, std::int64_t length) {
  const at::Tensor sums = at::empty({length}, at::kDouble);
  auto* const sum = sums.data_ptr<double>();
  for (std::int64_t i = 0; i < length; ++i) sum[i] = counts.empty() ? 0 : counts[i].on_host;
  all_reduce(group, call, sums);
  for (std::size_t i = 0; i < counts.size(); ++i)
    counts[i].on_host = sum[i] == 0 ? 0 : counts[i].on_host / sum[i];
  return counts;
}

/// The same, without the host seeing them.
std::vector<Amount> share_on_device(CheckedGroup& group, const CollectiveCall& call,
                                    std::vector<Amount> counts, std::int64_t length,
                                    at::Device device) {
  const std::vector<at::Tensor> parts =
      c10::fmap(counts, [&](const Amount& count) { return count.as_double_on(device); });
  const at::Tensor own = parts.empty() ? at::zeros({length}, at::device(device).dtype(at::kDouble))
                         : parts.size() == 1 ? parts.front().view({1})
                                             : at::stack(parts);
  const at::Tensor sums = own.clone();
  all_reduce(group, call, sums);
  const at::Tensor shares = own.div(sums).nan_to_num_();
  for (std::int64_t i = 0; i < std::ssize(counts); ++i) counts[i] = Amount::of(shares[i]);
  return counts;
}

}  // namespace

at::Tensor scale_terms(const LossTerms& loss, std::span<const Amount> shares) {
  const std::vector<LossTerm>& terms = loss.all();
  // The gradient of an empty quotient is 0 / 0, which only a hook below the division can mend.
  if (terms.size() == 1 && !terms.front().divisor.defined()) return as_tensor(shares.front());
  for (std::size_t i = 0; i < terms.size(); ++i) {
    terms[i].parent->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [slot = terms[i].slot, share = shares[i]](variable_list gradients,
                                                  const variable_list& /*incoming*/) {
          if (gradients[slot].defined()) gradients[slot] = times_share(gradients[slot], share);
          return gradients;
        }));
  }
  return as_tensor({1});
}

TermShares::TermShares(const at::Tensor& loss, std::span<const NamedTensor> parameters,
                       std::unordered_set<std::uint64_t>& verified)
    : terms_(loss, parameters) {
  if (terms_.all().empty()) return;
  own_ = {.with_terms = 1,
          .with_parameter_terms = terms_.count(LossTerm::Kind::of_parameters) > 0 ? 1.0 : 0.0,
          .with_count_on_device = terms_.has_count_on_device() ? 1.0 : 0.0,
          .means = static_cast<double>(terms_.count(LossTerm::Kind::mean))};
  if (own_.means > 0) own_.on_means = Agreement::on(terms_.hash_of_means());
  const std::uint64_t form = terms_.hash_of_form();
  if (!verified.contains(form)) verify_terms(terms_, parameters, Multipliers::checked);
  verified.insert(form);
  if (const std::uint64_t factors = hash_of_tensor_factors(terms_); factors != 0)
    own_.on_tensor_factors = Agreement::on(factors);
}

TermShares TermShares::of_sum() {
  TermShares shares;
  shares.own_.with_terms = 1;
  return shares;
}

void TermShares::exchange(CheckedGroup& group, CollectiveCall call, const TermTotals& all,
                          at::Device device) {
  ranks_with_terms_ = all.with_terms;
  if (!own_.on_means.holds_in(all.on_means) ||
      !own_.on_tensor_factors.holds_in(all.on_tensor_factors)) {
    call.set_error(
        "expected every rank's loss to have the same means with the same constant factors, got "
        "different ones. Compute each term on every rank, even over no rows, and keep the size of "
        "the batch out of the factors. If the whole loss is one mean, pass the number of its rows "
        "or tokens: backward(loss, weight).");
  }
  std::vector<Amount> means;
  for (const LossTerm& term : terms_.all()) {
    if (term.kind == LossTerm::Kind::mean) means.push_back(term.reduction.count);
  }
  if (all.means > 0) {
    const auto length = static_cast<std::int64_t>(all.means / all.on_means.ranks);
    if (!call.error.empty()) means.clear();
    call.op = Reduce::sum;
    means = all.with_count_on_device > 0
                ? share_on_device(group, call, std::move(means), length, device)
                : share_on_host(group, call, std::move(means), length);
  } else if (all.on_tensor_factors.ranks > 0) {
    group.check(call);
  }
  auto next = means.begin();
  for (const LossTerm& term : terms_.all()) {
    shares_.push_back(term.kind == LossTerm::Kind::mean  ? *next++
                      : term.kind == LossTerm::Kind::sum ? Amount{1}
                                                         : Amount{1 / all.with_parameter_terms});
  }
}

at::Tensor TermShares::scale_graph() const {
  return has_terms() ? scale_terms(terms_, shares_) : as_tensor({0});
}

at::Tensor TermShares::part_of(const at::Tensor& loss) const {
  const c10::NoGradGuard no_grad;
  const std::vector<LossTerm>& terms = terms_.all();
  if (terms.size() < 2) return terms.empty() ? loss : times_share(loss, shares_.front());

  // The terms that can be computed again are taken out, and the rest needs a common share.
  const at::Tensor rest = loss.clone();
  at::Tensor part = at::zeros_like(rest);
  std::optional<Amount> common;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (!terms[i].reduction.evaluate || terms[i].divisor.defined()) {
      if (!common) common = shares_[i];
      part = at::where(as_tensor(*common).isclose(as_tensor(shares_[i]).to(as_tensor(*common))),
                       part, NAN);
      continue;
    }
    at::Tensor value = terms[i].reduction.evaluate().to(at::kDouble).mul(terms[i].factors.product);
    for (const at::Tensor& factor : terms[i].factors.tensors) value = value.mul(factor.reshape({}));
    part.add_(times_share(value, shares_[i]));
    rest.sub_(value);
  }
  // Without such terms the rest is a constant, or the NaN of a mean over nothing.
  return part.add_(common ? times_share(rest, *common)
                          : rest.nan_to_num_().div_(ranks_with_terms_));
}

at::Tensor TermShares::part_of_batch() const {
  const auto mean = std::ranges::find(terms_.all(), LossTerm::Kind::mean, &LossTerm::kind);
  if (mean != terms_.all().end()) return as_tensor(shares_[mean - terms_.all().begin()]);
  return as_tensor({has_terms() ? 1 / ranks_with_terms_ : 0});
}

}  // namespace lockstep::detail
