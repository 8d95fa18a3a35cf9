#pragma once

#include <unordered_set>

#include "sharding/src/loss/terms.h"

namespace lockstep::detail {

/// Lets ranks compare a hash within a sum: if two differ, one of them differs from the mean.
struct Agreement {
  double ranks = 0;
  double sum = 0;

  static Agreement on(std::uint64_t hash) { return {1, static_cast<double>(hash >> 32)}; }
  [[nodiscard]] bool holds_in(const Agreement& all) const {
    return ranks == 0 || sum * all.ranks == all.sum;
  }
};

/// What the ranks add up about their losses, in the check before a pass without a weight.
struct TermTotals {
  /// The ranks that have any term, a term of the parameters, or a count on a GPU.
  double with_terms = 0;
  double with_parameter_terms = 0;
  double with_count_on_device = 0;
  /// The ranks' numbers of means.
  double means = 0;
  Agreement on_means{};
  Agreement on_tensor_factors{};
};

/// Makes backward scale each term by its share, and returns the gradient that it is to start from.
[[nodiscard]] at::Tensor scale_terms(const LossTerms& loss, std::span<const Amount> shares);

/// One rank's loss in a pass without a weight, and its share of each term. See terms.h.
class TermShares {
 public:
  /// For a rank without rows.
  TermShares() = default;
  /// Throws for a loss that cannot be read. `verified` holds the forms that have passed before.
  TermShares(const at::Tensor& loss, std::span<const NamedTensor> parameters,
             std::unordered_set<std::uint64_t>& verified);
  /// For a loss that needs no reading, since the ranks' gradients just add up.
  static TermShares of_sum();

  [[nodiscard]] const TermTotals& own() const { return own_; }
  [[nodiscard]] bool has_terms() const { return own_.with_terms > 0; }

  /// Collective. Adds up the counts of the ranks' means.
  void exchange(CheckedGroup& group, CollectiveCall call, const TermTotals& all, at::Device device);

  /// After `exchange`, once. As `scale_terms`.
  [[nodiscard]] at::Tensor scale_graph() const;
  /// This rank's part of the global batch's loss, from its own `loss` as a double. NaN where terms
  /// whose values the graph does not keep have different shares.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& loss) const;
  /// This rank's part of the batch, as a tensor.
  [[nodiscard]] at::Tensor part_of_batch() const;

 private:
  LossTerms terms_;
  TermTotals own_;
  double ranks_with_terms_ = 0;
  /// For each term.
  std::vector<Amount> shares_;
};

}  // namespace lockstep::detail
