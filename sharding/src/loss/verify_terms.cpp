#include <algorithm>
#include <bit>
#include <cmath>

#include <fmt/format.h>

#include "sharding/src/loss/terms.h"

namespace lockstep::detail {
namespace {

using Kind = LossTerm::Kind;

constexpr std::string_view kSumRemedy =
    "Write a mean with mean(). If the whole loss is a sum with constant factors, call "
    "backward_sum(loss). ";

bool is_close(double one, double other) {
  // Wide enough for the epsilon that programs add to a divisor.
  return std::abs(one - other) <= 1e-5 * std::max(std::abs(other), 1.0);
}

void verify_divisor(const LossTerm& term, const LossTerms& terms, const at::Tensor& targets) {
  const auto divisor = term.divisor.item<double>();
  const auto unmasked = term.unmasked.item<double>();
  // A mask may be broadcast over the last dimensions, and the divisor may count those too.
  double broadcast = 1;
  bool is_count = unmasked == 0 || is_close(divisor, unmasked);
  for (auto d = std::ssize(term.reduction.shape) - 1; d > 0; --d) {
    broadcast *= static_cast<double>(term.reduction.shape[d]);
    is_count = is_count || is_close(divisor, unmasked * broadcast);
  }
  // Label smoothing with class weights divides by the count of the term beside it.
  const auto has_it_as_count = [&](const LossTerm& other) {
    return other.kind == Kind::mean && !other.divisor.defined() &&
           is_close(divisor, other.reduction.count.read());
  };
  if (targets.defined()) is_count = is_count || is_close(divisor, targets.item<double>());
  if (is_count || std::ranges::any_of(terms.all(), has_it_as_count)) return;
  throw UnreadableLoss(
      fmt::format("a sum of {} unmasked values that is divided by {}", unmasked, divisor),
      "For a divisor that is the same on every rank, call backward_sum(loss). ");
}

/// Whether `number` is the term's elements, its rows, or what a mask leaves of its sum.
bool is_count_of(const LossTerm& term, double number) {
  if (number <= 1) return false;
  const at::DimVector& shape = term.reduction.shape;
  const at::Tensor unmasked = term.kind == Kind::sum ? count_unmasked(*term.node) : at::Tensor();
  return is_close(number, term.reduction.count.read()) ||
         (!shape.empty() && is_close(number, static_cast<double>(shape[0]))) ||
         (unmasked.defined() && is_close(number, unmasked.item<double>()));
}

/// A mean times its count is a sum, and a sum over its count is a mean.
void verify_multiplier(const LossTerm& term, double multiplier) {
  const double count = term.kind == Kind::mean ? multiplier : 1 / multiplier;
  if (!is_count_of(term, count)) return;
  throw UnreadableLoss(
      fmt::format("the factor {}, which may or may not come from this rank's {} rows or tokens",
                  multiplier, std::round(count)),
      term.kind == Kind::sum
          ? std::string(kSumRemedy)
          : fmt::format("Write a sum with sum(), and a constant factor as `/ (1 / {})`. ",
                        multiplier));
}

/// As `w / w.sum()` or `w / w.mean()` would be, for a weight of each of this rank's rows.
bool is_normalised(const at::Tensor& weights, const LossTerm& term) {
  const at::DimVector& shape = term.reduction.shape;
  if (weights.dim() != std::ssize(shape) || weights.size(0) < 2 || !weights.is_floating_point() ||
      !weights.frac().any().item<bool>()) {
    return false;
  }
  const auto sum = weights.sum(at::kDouble).item<double>();
  return is_close(sum, 1) || is_close(sum / static_cast<double>(weights.numel()), 1);
}

InnerFactors factors_within(const LossTerm& term) {
  const std::string name = term.node != nullptr ? operator_of(*term.node) : "";
  return name == "Sum" || name == "Mean" ? inner_factors_of(*term.node) : InnerFactors();
}

/// A loss may divide by its count before it adds up.
void verify_inner_factors(const LossTerm& term) {
  const InnerFactors inner = factors_within(term);
  for (const at::Tensor& divisor : inner.divisors) {
    if (divisor.dim() > 0 || term.kind == Kind::mean) continue;
    throw UnreadableLoss(fmt::format("a sum of values over {}, which may or may not count its rows",
                                     divisor.item<double>()),
                         kSumRemedy);
  }
  for (const at::Tensor& multiplier : inner.multipliers) {
    if (multiplier.dim() == 0) {
      if (term.kind == Kind::sum) verify_multiplier(term, multiplier.item<double>());
    } else if (!term.divisor.defined() && is_normalised(multiplier, term)) {
      throw UnreadableLoss("weights that are normalised over this rank's rows alone",
                           "Write it as (x * w).sum() / w.sum(). ");
    }
  }
}

/// Beside a sum over the rows, a term of the parameters may count once for each of them.
void verify_parameter_term(const LossTerm& term, const LossTerms& terms) {
  for (const LossTerm& sum : terms.all()) {
    for (const double multiplier : term.inner_multipliers) {
      if (sum.kind != Kind::sum || !is_count_of(sum, multiplier)) continue;
      throw UnreadableLoss(
          fmt::format("parameters times {}, which may or may not count this rank's rows",
                      multiplier),
          "Add that term to each row before the sum, or write a constant factor as a division. ");
    }
  }
}

}  // namespace

void verify_terms(const LossTerms& terms, std::span<const NamedTensor> parameters,
                  Multipliers treatment, const at::Tensor& targets) {
  for (const LossTerm& term : terms.all()) {
    if (term.kind == Kind::of_parameters) {
      verify_parameter_term(term, terms);
      continue;
    }
    if (term.divisor.defined()) verify_divisor(term, terms, targets);
    for (const Edge& operand : term.node->next_edges()) {
      if (const std::string name = find_row_mixing(operand, parameters); !name.empty()) {
        throw UnreadableLoss(
            fmt::format("a term whose {} combines or picks the batch's rows", name), kGatherRemedy);
      }
    }
    if (treatment == Multipliers::checked || term.kind == Kind::sum) {
      for (const double multiplier : term.factors.multipliers) verify_multiplier(term, multiplier);
      for (const at::Tensor& factor : term.factors.tensors)
        verify_multiplier(term, factor.item<double>());
    }
    verify_inner_factors(term);
  }
}

std::uint64_t hash_of_tensor_factors(const LossTerms& terms) {
  std::uint64_t hash = 0;
  const auto agree_on = [&](const at::Tensor& factor) {
    hash = hash_combine(hash, std::bit_cast<std::uint64_t>(factor.item<double>()));
  };
  for (const LossTerm& term : terms.all()) {
    std::ranges::for_each(term.factors.tensors, agree_on);
    for (const at::Tensor& divisor : factors_within(term).divisors) {
      if (divisor.dim() == 0) agree_on(divisor);
    }
  }
  return hash;
}

}  // namespace lockstep::detail
