#pragma once

#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "sharding/src/model/model_view.h"
#include "sharding/src/reducer/bucket_schedule.h"
#include "sharding/src/reducer/carried_gradients.h"
#include "sharding/src/reducer/grad_status.h"
#include "sharding/src/reducer/gradient_hook.h"

namespace lockstep::detail {

/// Runs autograd from `loss`, whose own gradient is `seed`.
using Backward = void (*)(const at::Tensor& loss, const at::Tensor& seed);

/// How one pass enters the step's sums.
struct PassScale {
  /// The gradient that backward starts from: a number on the host, or a tensor on the loss's
  /// device.
  at::Tensor seed;
  /// The pass's gradients are multiplied by this factor as they are added to the buckets.
  double factor = 1;
  /// The gradients count as zeros, whatever they are.
  bool has_zero_weight = false;
  /// Stands for `has_zero_weight` in a step of one pass whose weight is on the GPU.
  at::Tensor has_zero_weight_on_device{};
};

/// Takes the trainable parameters' gradients from autograd into buckets during a step, and gives
/// the parameters the sums at the end of the step. A change of the parameters needs a new reducer.
class Reducer {
 public:
  /// Collective.
  Reducer(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
          const ShardedParams& sharded_params, CarriedGradients& carried,
          const DataParallelOptions& options);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  /// The first parameter that was frozen, unfrozen, moved or reshaped since; null if none was.
  [[nodiscard]] const NamedTensor* first_change(const ModelView& replica) const;

  /// A step `accumulates` if some rank has several passes.
  void begin_step(bool accumulates);

  void run_pass(Backward backward, const at::Tensor& loss, PassScale scale, bool is_last);

  /// Null outside a pass.
  [[nodiscard]] const PassScale* pass_scale() const { return pass_ ? &pass_->scale : nullptr; }

  /// Collective. Completes the sums, and returns them in large pieces.
  std::vector<at::Tensor> finish_sums(const CollectiveCall& call,
                                      std::span<const GradStatus> merged);

  /// Collective. Gives each parameter its carried gradient, plus the step's sum if `keep_sums`.
  void end_step(const CollectiveCall& call, std::span<const GradStatus> merged, bool keep_sums);

  [[nodiscard]] Buckets& buckets() { return buckets_; }
  [[nodiscard]] BucketSchedule& schedule() { return schedule_; }
  [[nodiscard]] std::span<const NamedTensor> parameters() const { return trainable_; }
  /// The status of each slot on this rank, once the rank's passes are over.
  [[nodiscard]] std::span<const GradStatus> statuses();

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

  CheckedGroup& group_;
  CarriedGradients& carried_;
  std::vector<Form> forms_;
  std::vector<NamedTensor> trainable_;
  /// The position of each trainable parameter in the replica.
  std::vector<std::size_t> indices_;
  Buckets buckets_;
  BucketSchedule schedule_{group_, buckets_};
  std::vector<Buckets::Place> next_order_;
  std::vector<GradStatus> statuses_;
  /// For each slot, the gradients that came after the slot's bucket was launched.
  std::vector<at::Tensor> late_;
  std::optional<Pass> pass_;
  bool has_run_a_pass_ = false;
  std::vector<GradientHook> hooks_;
};

}  // namespace lockstep::detail
