#pragma once

#include <span>
#include <vector>

#include "sharding/src/reducer/grad_status.h"
#include "sharding/src/reducer/sharded_params.h"

namespace lockstep::detail {

/// How a model treats a `backward()` that is not Lockstep's.
enum class LocalBackward {
  allowed,
  /// The call throws once an optimizer has used a gradient that no step has shared.
  watched,
  refused,
};

/// Note [Carried gradients]
///
/// As in PyTorch, a step adds to what `grad()` already holds. That *carried* gradient is set aside
/// while the step runs, and added to the step's sum at the end. A gradient that the last step left
/// is the same on all ranks. An *external* gradient is any other, such as that of a *local
/// backward*: a call of `backward()` that is not Lockstep's. External gradients may differ between
/// the ranks, so they are averaged.
///
/// A parameter is known by its position in the replica. The arguments must outlive this object.
class CarriedGradients {
 public:
  CarriedGradients(CheckedGroup& group, const ModelView& replica,
                   const ShardedParams& sharded_params);

  /// Records that autograd has added to a gradient outside this model's passes. `in_another_pass`
  /// says that a pass of another `DataParallel` did it.
  void note_local_backward(std::size_t index, bool in_another_pass);

  /// `refuse` throws, with the cause that it is given. A local backward ends in the caller's own
  /// code, where no binding could translate the exception for another language.
  void set_local_backward(LocalBackward treatment,
                          void (*refuse)(const std::string& cause) = nullptr) {
    treatment_ = treatment;
    refuse_ = refuse;
  }

  /// Whether a local backward has reached the parameter since the last step.
  [[nodiscard]] bool has_local_gradient(std::size_t index) const {
    return histories_[index].has_local_gradient;
  }

  /// Copies the gradients before a step. A failure here leaves the model unchanged.
  void copy_aside();
  /// Leaves the parameters without gradients, once the step is open.
  void begin_step();
  /// Before each later pass, takes the gradients of local backwards since the previous pass.
  void take_local_gradients();

  /// Fills in the fields of `status` that are about carried gradients.
  void describe(std::size_t index, GradStatus& status) const;
  /// Collective if there were external gradients. Returns what to add to each slot's sum, which is
  /// the same on every rank, or is this rank's part. `indices` are the slots' positions.
  std::vector<at::Tensor> reduce(CollectiveCall call, std::span<const std::size_t> indices,
                                 std::span<const GradStatus> merged, bool ran_a_pass);
  /// Records the gradients as the step leaves them.
  void end_step();
  /// Gives each parameter the gradient that it had before the step, after an error.
  void abandon_step();

 private:
  struct Entry {
    at::Tensor earlier;
    at::Tensor within_step;
    /// `earlier` may differ between ranks.
    bool is_external = false;
    std::int64_t edits = 0;
  };
  /// What has become of `grad()` since Lockstep last set it.
  struct History {
    const void* data = nullptr;
    std::int64_t version = 0;
    /// The version of the parameter itself, which an optimizer's step raises.
    std::int64_t parameter_version = 0;
    bool has_local_gradient = false;
    bool is_from_another_pass = false;
  };

  void require_not_from_another_pass(std::size_t index) const;

  CheckedGroup& group_;
  const ModelView& replica_;
  const ShardedParams& sharded_;
  std::vector<Entry> entries_;
  std::vector<History> histories_;
  LocalBackward treatment_ = LocalBackward::watched;
  void (*refuse_)(const std::string&) = nullptr;
  bool has_warned_of_unshared_ = false;
  bool has_warned_of_unequal_ = false;
};

}  // namespace lockstep::detail
