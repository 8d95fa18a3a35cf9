#pragma once

#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "sharding/src/model_view.h"
#include "sharding/src/reducer/buckets.h"
#include "sharding/src/reducer/carried_gradients.h"
#include "sharding/src/reducer/gradient_hook.h"
#include "sharding/src/reducer/usage.h"

namespace lockstep::detail {

/// Runs autograd from a loss, with the gradient of that.
using Backward = void (*)(const at::Tensor& loss, const at::Tensor& seed);

/// How one pass enters the step's sums.
struct PassScale {
  /// What backward starts from: a number on the host, or a tensor on the loss's device.
  at::Tensor seed;
  /// What its gradients are multiplied by as they are added.
  double factor = 1;
  /// The gradients count as zeros, whatever they are.
  bool has_zero_weight = false;
  /// The same, where only the device knows. For a step of one pass.
  at::Tensor has_zero_weight_on_device{};
};

/// Takes the trainable parameters' gradients from autograd into buckets during a step, and gives
/// the parameters the sums at its end. It is built anew when the parameters change.
class Reducer {
 public:
  /// Collective.
  Reducer(GroupImpl& group, const CollectiveCall& call, const ModelView& replica,
          const ShardedParams& sharded_params, CarriedGradients& carried,
          const DataParallelOptions& options);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  /// The first parameter that was frozen, unfrozen, moved or reshaped since; null if none was.
  [[nodiscard]] const NamedTensor* first_change(const ModelView& replica) const;

  /// A step `accumulates` if some rank has several passes.
  void begin_step(bool accumulates);

  /// Runs backward.
  void run_pass(Backward backward, const at::Tensor& loss, PassScale scale, bool is_last);

  /// Launches the first `count` buckets; if `as_they_fill`, also the later ones as they fill.
  void launch(int count, bool as_they_fill);

  /// How many buckets were launched as they filled. Other ranks may be behind.
  [[nodiscard]] int count_launched_eagerly() const {
    return as_they_fill_ ? buckets_.count_launched() : 0;
  }

  /// Collective. Completes the sums, and returns them in large pieces.
  std::vector<at::Tensor> finish_sums(const CollectiveCall& call, std::span<const Usage> merged);

  /// Collective. Gives each parameter what is carried, plus its sum if `keep_sums`.
  void end_step(const CollectiveCall& call, std::span<const Usage> merged, bool keep_sums);

  [[nodiscard]] Buckets& buckets() { return buckets_; }
  [[nodiscard]] std::span<const NamedTensor> parameters() const { return trainable_; }
  /// This rank's, once its passes are over.
  [[nodiscard]] std::span<const Usage> usage();

 private:
  /// Whether a parameter is trainable, and its dtype, device, shape and strides.
  using Form = std::tuple<bool, at::ScalarType, at::Device, at::DimVector, at::DimVector>;
  struct Pass {
    bool is_last;
    PassScale scale;
    std::vector<int> arrivals;
    int arrival_count = 0;
  };

  static Form form_of(const at::Tensor& parameter);
  void on_gradient(int slot);

  GroupImpl& group_;
  CarriedGradients& carried_;
  std::vector<Form> forms_;
  std::vector<NamedTensor> trainable_;
  /// Their positions in the replica.
  std::vector<std::size_t> indices_;
  Buckets buckets_;
  std::vector<Buckets::Place> next_order_;
  std::vector<Usage> usage_;
  /// For each slot, what came after its bucket was launched.
  std::vector<at::Tensor> late_;
  std::optional<Pass> pass_;
  bool as_they_fill_ = false;
  bool has_run_a_pass_ = false;
  std::vector<GradientHook> hooks_;
};

}  // namespace lockstep::detail
