#pragma once

#include <string>
#include <unordered_map>

#include "sharding/src/loss/term_values.h"
#include "sharding/src/loss/terms.h"

// The loss of one batch that is split over both ranks and passes: a trainer's accumulated step, or
// its whole evaluation. Each forward pass gives a *part*, whose terms are read as terms.h says.
//
// A trainer's user cannot pass a weight, so nothing is refused here. Each part comes with a
// *default count*, which is its number of targets or rows. A loss that cannot be read, or whose
// terms differ between the parts, is taken for one mean over the default count.
//
// Counts and values are vectors on the loss's device, so that the host never waits for them. Their
// first element is of the whole loss, by the default count, and the others are of its terms.

namespace lockstep::detail {

/// What parts must have in common for their terms to belong together.
struct LossForm {
  /// A constant loss has no terms, and fits any form.
  std::int64_t terms = 0;
  /// A bit for each term that is a sum over the batch.
  std::uint64_t sums = 0;
  std::uint64_t hash = 0;
  std::int64_t is_unread = 0;

  bool operator==(const LossForm&) const = default;
  [[nodiscard]] bool is_constant() const { return *this == LossForm{}; }
  /// Two forms that differ make an unread one.
  void merge(const LossForm& other);
  /// Collective. Merges the forms of all ranks.
  void agree(CheckedGroup& group, const CollectiveCall& call);
  /// Sets the total count of each sum to 1, since its parts add up undivided.
  void exempt_sums(const at::Tensor& totals) const;
};

struct LossPart {
  at::Tensor loss;
  LossTerms terms{};
  LossForm form{};
  /// All 0 for a filler.
  at::Tensor counts{};
  /// Each term's value times its count. Undefined if the values were not recorded.
  at::Tensor weighted{};
  /// For several terms: what they leave of the loss, such as a constant or a weight penalty.
  at::Tensor rest{};
};

/// Reads the losses of one model.
class LossReader {
 public:
  explicit LossReader(std::vector<NamedTensor> parameters) : parameters_(std::move(parameters)) {}

  /// Waits for the device only at the first loss of a form that has a masked mean or a factor.
  /// `known_counts` are as `LossTerms` takes them.
  [[nodiscard]] LossPart read(const at::Tensor& loss, const at::Tensor& default_count,
                              std::vector<double> known_counts, const TermValues* values);
  /// For a loss that is not to be read.
  [[nodiscard]] static LossPart take_whole(const at::Tensor& loss, const at::Tensor& default_count);

  /// What was found in the last loss that could not be read.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  LossForm form_of(const LossTerms& terms, const at::Tensor& default_count);

  std::vector<NamedTensor> parameters_;
  /// What `verify_terms` has found in each form; empty if nothing.
  std::unordered_map<std::uint64_t, std::string> problems_of_forms_;
  std::string problem_;
};

}  // namespace lockstep::detail
