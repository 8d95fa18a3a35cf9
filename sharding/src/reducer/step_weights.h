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
  /// If set, it stands for `weight`.
  std::optional<at::Tensor> weight_tensor{};
  bool is_summed = false;
  bool is_last = true;
  /// What a front end has found wrong with the call.
  std::string problem{};
  Backward backward = [](const at::Tensor& root, const at::Tensor& seed) { root.backward(seed); };

  // The step fills in the rest.
  bool is_filler = false;
  /// Of a loss without a weight.
  TermShares terms{};
};

/// Sets an error for a weight that is negative or not finite.
void check_weight(double weight, CollectiveCall& call);

/// The arithmetic that makes a step's sums Σ weight·∇loss / Σ weight.
///
/// A weight has to enter before backward, since synchronised batch norm carries gradient between
/// ranks, and must not scale a pass up, which overflows half precision. So a pass is seeded with
/// weight / reference. The reference starts as the step's first non-zero total, which is its unit,
/// and grows for a pass that weighs more. Gradients are multiplied by reference / unit as they are
/// added, and the sums by unit / Σ weight at the end. For one pass a rank, both factors are 1.
///
/// In a step without weights, `TermShares` scales each pass, and the passes just add up.
class StepWeights {
 public:
  /// What this rank adds in the check before a pass.
  [[nodiscard]] double excess(double weight) const { return weight > reference_ ? weight : 0; }
  /// Takes the ranks' sum of that.
  void raise_reference(double total_excess);
  /// Collective. In place of those two, in a step of one pass a rank, where a weight is on a GPU.
  void add_on_device(GroupImpl& group, const CollectiveCall& call, const PassRequest& request,
                     at::Device device);

  /// In place of them all, before each pass of a step without weights.
  void do_without(const TermTotals& all);
  [[nodiscard]] bool does_without() const { return does_without_; }

  /// Whether some pass may have had weight.
  [[nodiscard]] bool any() const { return unit_ > 0; }
  /// Whether the pass would be scaled up, if it kept to the other ranks' reference.
  [[nodiscard]] bool is_heavy(const PassRequest& request) const {
    return request.weight > reference_;
  }

  /// Counts a pass, which has a loss. One that `exchanges` gradient with other ranks' passes keeps
  /// to their reference, and keeps what they send it even if it has no weight.
  PassScale add_pass(const PassRequest& request, double loss_scale, bool exchanges);
  void add_loss(const PassRequest& request);

  /// Collective, after the passes, unless there was only one a rank.
  void add_up(GroupImpl& group, const CollectiveCall& call);
  /// Σ weight; NaN if only the device knows it, or without weights.
  [[nodiscard]] double total() const;
  /// What the sums have yet to be multiplied by.
  [[nodiscard]] double final_factor() const { return any() ? unit_ / total_ : 1; }
  /// This rank's weight; 0 if only the device knows it.
  [[nodiscard]] double own() const { return own_on_device_.defined() ? 0 : own_; }
  /// This rank's part of Σ weight, as a tensor.
  [[nodiscard]] at::Tensor own_share() const;
  /// Collective. Σ weight·loss / Σ weight, over the passes that `add_loss` saw.
  [[nodiscard]] at::Tensor mean_loss(GroupImpl& group, const CollectiveCall& call,
                                     at::Device device) const;

 private:
  double unit_ = 0;
  double reference_ = 0;
  double own_ = 0;
  double total_ = 0;
  at::Tensor own_on_device_;
  at::Tensor total_on_device_;
  at::Tensor weighted_losses_;
  bool does_without_ = false;
  /// Without weights: this rank's part of its last batch.
  at::Tensor part_of_batch_;
};

}  // namespace lockstep::detail
