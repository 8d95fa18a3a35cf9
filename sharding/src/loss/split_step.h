#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "sharding/src/loss/loss_tally.h"

namespace lockstep::detail {

/// Scales the parts of a step's loss, so that their gradients add up to that of the whole batch.
///
/// A part's share of a term is its count over the term's total count. But the total is needed
/// before the first backward pass, when the later parts have not run. For a loss of one term, the
/// step estimates the total from the default counts, and corrects the gradients at its end. Several
/// terms would each need another correction, so the caller first runs the later parts forward.
class SplitStep {
 public:
  /// Collective, with the step's first part.
  SplitStep(CheckedGroup& group, CollectiveCall call, const LossPart& first);

  /// Whether the later parts have to be read before `plan`. The same on every rank.
  [[nodiscard]] bool needs_counts() const { return form_.terms > 1; }
  [[nodiscard]] bool is_constant() const { return form_.is_constant(); }
  /// Before `plan`, with a later part.
  void count(const LossPart& later);
  /// Collective. `uncounted` is the default count of this rank's parts that `count` has not seen;
  /// unset on all ranks if there are none.
  void plan(const std::optional<at::Tensor>& uncounted);

  /// The loss to run backward on, once for each part. The ranks' gradients are then summed.
  [[nodiscard]] at::Tensor scale(const LossPart& part);
  /// Collective, once the gradients are summed. Corrects them, and returns the whole loss.
  LossTally::Result finish(const std::vector<at::Tensor>& gradients);

 private:
  std::shared_ptr<CheckedGroup> group_;
  CollectiveCall call_;
  LossForm form_;
  /// This rank's counts before `plan`, and then the totals of all ranks.
  at::Tensor totals_;
  /// The default count of the parts of another form that `count` has seen.
  at::Tensor unmatched_;
  /// The counts of the parts that were scaled. Undefined if the totals are certain.
  at::Tensor scaled_;
  LossTally tally_;
};

}  // namespace lockstep::detail
