#pragma once

#include <optional>

#include "sharding/src/loss/term_shares.h"
#include "sharding/src/reducer/reducer.h"

namespace lockstep::detail {

/// One call of `backward`, `accumulate` or `idle`.
struct PassRequest {
  /// Unset for `idle`.
  std::optional<at::Tensor> loss{};
  bool has_weight = true;
  double weight = 0;
  /// If set, this tensor stands for `weight`.
  std::optional<at::Tensor> weight_tensor{};
  bool is_summed = false;
  bool is_last = true;
  /// What a front end has found wrong with the call.
  std::string problem{};
  Backward backward = [](const at::Tensor& root, const at::Tensor& seed) { root.backward(seed); };

  // The step fills in the rest.
  bool is_filler = false;
  /// The terms of a loss that came without a weight.
  TermShares terms{};
};

/// Sets an error for a weight that is negative or not finite.
void check_weight(double weight, CollectiveCall& call);

/// Note [Weights]
///
/// A step must give Σ weight·∇loss / Σ weight, but the total weight is known only at its end. Each
/// loss has to be scaled before backward, since synchronised batch norm carries gradients between
/// ranks. The scale has to stay at most 1, so that float16 cannot overflow.
///
/// So each pass's loss is scaled by its weight over a common divisor, the *reference*. The step's
/// first total weight above zero, the *unit*, is the first reference. If later passes weigh more,
/// their total becomes the reference. A gradient is multiplied by reference / unit as it is added
/// to its bucket, and the sums by unit / Σ weight at the end. With one pass on each rank, both
/// factors are 1.
///
/// In a step without weights, `TermShares` scales each pass, and the passes just add up.
class StepWeights {
 public:
  /// The weight of a pass that needs a larger reference, and 0 for any other pass.
  [[nodiscard]] double excess(double weight) const { return weight > reference_ ? weight : 0; }
  /// Takes the sum of all ranks' `excess`.
  void raise_reference(double total_excess);
  /// Collective. Replaces `raise_reference` if each rank has one pass, and a weight is on a GPU.
  void add_on_device(CheckedGroup& group, const CollectiveCall& call, const PassRequest& request,
                     at::Device device);

  /// Replaces `raise_reference` before each pass of a step without weights.
  void use_term_shares(const TermTotals& all);
  [[nodiscard]] bool uses_term_shares() const { return uses_term_shares_; }

  /// Whether some pass may have had weight.
  [[nodiscard]] bool any() const { return unit_ > 0; }

  /// Counts a pass, which has a loss. A pass that `exchanges` gradients with other ranks uses their
  /// reference, and keeps the gradients that they send even if its own weight is 0.
  PassScale add_pass(const PassRequest& request, double loss_scale, bool exchanges);
  void add_loss(const PassRequest& request);

  /// Collective, after the passes, unless each rank had only one.
  void add_up(CheckedGroup& group, const CollectiveCall& call);
  /// Σ weight; NaN if only the device knows it, or without weights.
  [[nodiscard]] double total() const;
  /// What the sums have yet to be multiplied by; 0 if no pass had weight.
  [[nodiscard]] double final_factor() const { return any() ? unit_ / total_ : 0; }
  /// This rank's weight; 0 if only the device knows it.
  [[nodiscard]] double own() const { return own_; }
  /// This rank's part of Σ weight, as a tensor.
  [[nodiscard]] at::Tensor own_share() const;
  /// Collective. Σ weight·loss / Σ weight, over the passes that `add_loss` saw.
  [[nodiscard]] at::Tensor mean_loss(CheckedGroup& group, const CollectiveCall& call,
                                     at::Device device) const;

 private:
  double unit_ = 0;
  double reference_ = 0;
  double own_ = 0;
  double total_ = 0;
  at::Tensor own_on_device_;
  at::Tensor total_on_device_;
  at::Tensor weighted_losses_;
  bool uses_term_shares_ = false;
  /// Without weights: this rank's part of its last batch.
  at::Tensor part_of_batch_;
};

}  // namespace lockstep::detail
