#include "sharding/src/loss/loss_part.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <lockstep/filler.h>

#include "comm/internal/consensus.h"

namespace lockstep::detail {
namespace {

constexpr LossForm kUnread{.is_unread = 1};

at::Tensor as_double(const at::Tensor& number) {
  return number.detach().reshape({}).to(at::kDouble);
}

/// What a term adds to the loss. Undefined if its reduction was not recorded.
at::Tensor value_of(const LossTerm& term, const at::Tensor& count, const TermValues& values) {
  if (term.kind == LossTerm::Kind::of_parameters) return at::zeros_like(count);
  at::Tensor value = values.of(*term.node);
  if (!value.defined()) return value;
  value = value.mul(term.factors.product);
  for (const at::Tensor& factor : term.factors.tensors) value = value.mul(as_double(factor));
  return term.reduction.is_mean ? value : value.div(count);
}

/// A count of 0 gives 0 even of NaN, which the mean of nothing is.
at::Tensor weigh(const at::Tensor& values, const at::Tensor& counts) {
  return values.mul(counts).masked_fill_(counts.eq(0), 0);
}

}  // namespace

void LossForm::merge(const LossForm& other) {
  if (!other.is_constant()) *this = is_constant() || *this == other ? other : kUnread;
}

void LossForm::agree(CheckedGroup& group, const CollectiveCall& call) {
  for (const LossForm& other : gather_records(group, call, *this)) merge(other);
}

void LossForm::exempt_sums(const at::Tensor& totals) const {
  for (std::int64_t term = 0; term < terms; ++term) {
    if ((sums >> term & 1) != 0) totals[1 + term].fill_(1);
  }
}

LossPart LossReader::take_whole(const at::Tensor& loss, const at::Tensor& default_count) {
  const at::Tensor count = as_double(default_count).view({1});
  LossPart part{.loss = loss, .form = kUnread, .counts = is_filler() ? count.mul(0) : count};
  part.weighted = weigh(as_double(loss), part.counts);
  return part;
}

LossForm LossReader::form_of(const LossTerms& terms, const at::Tensor& default_count) {
  if (terms.all().empty()) return {};
  if (terms.all().size() > 64) throw UnreadableLoss("more than 64 terms");
  const auto [entry, is_new] = problems_of_forms_.try_emplace(terms.hash_of_form());
  std::string& problem = entry->second;
  try {
    // A factor that does come from the rows differs between parts, or else makes no difference.
    if (is_new) verify_terms(terms, parameters_, Multipliers::trusted, default_count);
  } catch (const UnreadableLoss& error) {
    problem = error.found();
  }
  if (!problem.empty()) throw UnreadableLoss(problem);
  LossForm form{.hash = hash_combine(terms.hash_of_means(), hash_of_tensor_factors(terms))};
  for (const LossTerm& term : terms.all())
    form.sums |= (term.kind == LossTerm::Kind::sum ? std::uint64_t{1} : 0) << form.terms++;
  return form;
}

LossPart LossReader::read(const at::Tensor& loss, const at::Tensor& default_count,
                          std::vector<double> known_counts, const TermValues* values) {
  LossPart part{.loss = loss};
  try {
    part.terms = LossTerms(loss, parameters_, std::move(known_counts));
    part.form = form_of(part.terms, default_count);
  } catch (const UnreadableLoss& error) {
    problem_ = error.found();
    return take_whole(loss, default_count);
  }
  const at::Tensor whole = as_double(loss);
  const bool has_several = part.form.terms > 1;
  std::vector counts{as_double(default_count)};
  std::vector term_values{whole};
  for (const LossTerm& term : part.terms.all()) {
    // A sum, or a term of the parameters, counts once for each part.
    const Amount count = term.kind == LossTerm::Kind::mean ? term.reduction.count : Amount{1};
    counts.push_back(count.as_double_on(whole.device()));
    term_values.push_back(!has_several        ? whole
                          : values != nullptr ? value_of(term, counts.back(), *values)
                                              : at::Tensor());
  }
  part.counts = at::stack(counts);
  if (is_filler()) part.counts.zero_();
  if (!std::ranges::all_of(term_values, &at::Tensor::defined)) return part;
  const at::Tensor stacked = at::stack(term_values);
  part.weighted = weigh(stacked, part.counts);
  if (has_several && !is_filler()) part.rest = whole.sub(stacked.slice(0, 1).nansum());
  return part;
}

}  // namespace lockstep::detail
