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

/// A mean times its count is a sum, and a sum over its count is a mean.
void verify_multiplier(const LossTerm& term, double multiplier) {
  const at::DimVector& shape = term.reduction.shape;
  const double count = term.kind == Kind::mean ? multiplier : 1 / multiplier;
  const bool is_count = is_close(count, term.reduction.count.read()) ||
                        (!shape.empty() && is_close(count, static_cast<double>(shape[0])));
  if (count <= 1 || !is_count) return;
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

/// A loss may divide by its count before it adds up. Returns the single numbers among the factors.
std::vector<double> verify_inner_factors(const LossTerm& term) {
  const std::string name = operator_of(*term.node);
  if (name != "Sum" && name != "Mean") return {};
  const InnerFactors inner = inner_factors_of(*term.node);
  std::vector<double> numbers;
  for (const at::Tensor& divisor : inner.divisors) {
    if (divisor.dim() > 0) continue;
    numbers.push_back(divisor.item<double>());
    if (term.kind == Kind::mean) continue;
    throw UnreadableLoss(
        fmt::format("a sum of values over {}, which may or may not count its rows", numbers.back()),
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
  return numbers;
}

}  // namespace

std::uint64_t verify_terms(const LossTerms& terms, std::span<const NamedTensor> parameters,
                           Multipliers treatment, const at::Tensor& targets) {
  std::uint64_t hash = 0;
  const auto agree_on = [&](double number) {
    hash = hash_combine(hash, std::bit_cast<std::uint64_t>(number));
  };
  for (const LossTerm& term : terms.all()) {
    c10::SmallVector<double, 2> multipliers = term.factors.multipliers;
    for (const at::Tensor& factor : term.factors.tensors)
      agree_on(multipliers.emplace_back(factor.item<double>()));
    if (term.kind == Kind::of_parameters) continue;
    if (term.divisor.defined()) verify_divisor(term, terms, targets);
    for (const Edge& operand : term.node->next_edges()) {
      if (const std::string name = find_row_mixing(operand, parameters); !name.empty()) {
        throw UnreadableLoss(
            fmt::format("a term whose {} combines or picks the batch's rows", name), kGatherRemedy);
      }
    }
    if (treatment == Multipliers::checked || term.kind == Kind::sum) {
      for (const double multiplier : multipliers) verify_multiplier(term, multiplier);
    }
    std::ranges::for_each(verify_inner_factors(term), agree_on);
  }
  return hash;
}

}  // namespace lockstep::detail
