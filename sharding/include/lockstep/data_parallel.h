#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/group.h>

namespace torch::nn {
class Module;
}
namespace torch::jit {
struct Module;
}

namespace lockstep {

namespace detail {
struct DataParallelAccess;
class DataParallelImpl;
}  // namespace detail

/// Dynamic loss scaling, which keeps half-precision gradients from underflowing. The scale halves
/// after a step that overflows, and doubles after a run of steps that do not.
struct LossScaling {
  double initial_scale = 65536;
  std::int64_t growth_interval = 2000;
};

/// What becomes of a model's buffers, which each rank's forward passes may change.
enum class Buffers {
  checked,    ///< Each rank keeps its own, with one warning if they come to differ.
  local,      ///< Each rank keeps its own, without a warning.
  broadcast,  ///< Each step ends by giving all ranks those of rank 0.
  average,    ///< It gives them the mean, by the ranks' weights; of integers, rank 0's.
};

struct DataParallelOptions {
  /// Gradients are summed in buckets of about this size, each as soon as backward has filled it.
  std::int64_t bucket_bytes = 16 << 20;
  /// Sends float and double gradients as bfloat16, which for float halves the traffic. Replicas
  /// stay identical, but a gradient is then exact to about two digits only.
  bool bfloat16_transfer = false;
  std::optional<LossScaling> loss_scaling{};
  /// Compares the replicas, a slice in each step. If a parameter differs between ranks, a step
  /// throws on all of them within 100 steps, or else the next `Checkpoints::save` does. Turn it off
  /// only if replicas are meant to differ.
  bool check_replicas = true;
  Buffers buffers = Buffers::checked;
  /// Fills in `StepResult::mean_loss`, at the cost of one more small sum in each step.
  bool report_loss = false;
};

/// The result of a step. It is the same on every rank.
struct StepResult {
  /// The sum of the weights of all passes on all ranks. NaN if they stayed on the GPU, or if none
  /// were given.
  double total_weight = 0;
  /// With loss scaling: a gradient was not finite, so the step left none, and optimizers skip it.
  bool overflowed = false;
  /// With `report_loss`: the loss whose gradient the step took, as a double on the model's device,
  /// so that the host does not wait for it.
  at::Tensor mean_loss{};
};

struct UnusedParameter {
  std::string name;
  /// The ranks on which it got no gradient.
  std::vector<int> ranks;
};

/// Gives a model's replicas the gradient that one process would compute on the whole batch.
///
/// A step is any number of `accumulate` calls, then one `backward` or `idle`; ranks may differ in
/// both. It adds to each parameter's `grad()`, with the same bits on every rank:
///
/// - Without weights, the gradient of each call's loss on that call's global batch. Each mean in a
///   loss is read from its graph, and taken over all ranks with its own denominator.
/// - With weights, Σ weight·∇loss / Σ weight over all passes of all ranks. Each loss is then a mean
///   over `weight` rows or tokens.
///
/// Optimizers, `zero_grad` and `clip_grad_norm_` then work as usual. (A `ShardedOptimizer` changes
/// this: see there.)
///
/// A parameter that no rank used gets no gradient, and none does if Σ weight is 0. If a pass fails
/// on one rank, the step throws on all, and leaves the gradients as they were before it.
///
/// Gradients may be views of this object's buckets, which the next step reuses: clone one to keep
/// it. Within a step they are undefined. Either of the model and this object may outlive the other.
class LOCKSTEP_API DataParallel {
 public:
  /// Collective. Checks that all ranks hold the same model, on one device each, and gives them rank
  /// 0's parameters and buffers. Parameters may later be frozen, unfrozen or moved, between steps
  /// and on all ranks alike.
  DataParallel(const torch::nn::Module& model, const Group& group,
               const DataParallelOptions& options = {}, CallSite site = {});
  DataParallel(const torch::jit::Module& model, const Group& group,
               const DataParallelOptions& options = {}, CallSite site = {});
  /// The parameters are named by their positions: "0", "1" and so on.
  DataParallel(const std::vector<at::Tensor>& parameters, const Group& group,
               const DataParallelOptions& options = {}, CallSite site = {});

  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;
  ~DataParallel();

  /// Collective. Runs backward on this rank's last loss of the step, and ends the step. A loss that
  /// is not certain to be a sum of means and sums is refused on every rank, and needs a weight.
  StepResult backward(const at::Tensor& loss, CallSite site = {});
  /// Collective. Runs backward on a loss, and leaves the step open.
  void accumulate(const at::Tensor& loss, CallSite site = {});

  /// The same two for a loss that is not read: the global batch's is the sum of the ranks'.
  StepResult backward_sum(const at::Tensor& summed_loss, CallSite site = {});
  void accumulate_sum(const at::Tensor& summed_loss, CallSite site = {});

  /// As `backward` and `accumulate`, with a weight.
  StepResult backward(const at::Tensor& mean_loss, double weight, CallSite site = {});
  void accumulate(const at::Tensor& mean_loss, double weight, CallSite site = {});

  /// As `backward` and `accumulate`, for a loss that is a sum over its `weight` rows or tokens. Use
  /// these where all of a batch may be masked, since the mean of nothing is NaN.
  StepResult backward_sum(const at::Tensor& summed_loss, double weight, CallSite site = {});
  void accumulate_sum(const at::Tensor& summed_loss, double weight, CallSite site = {});

  /// The last four, with the weight as a tensor of one number, such as `mask.sum()`.
  ///
  /// The host does not wait for a weight on the GPU if each rank has one pass and there is no loss
  /// scaling. Then a Σ weight of 0 gives gradients of zeros, and a bad weight is thrown by a later
  /// step. In all other cases the host reads it.
  StepResult backward(const at::Tensor& mean_loss, const at::Tensor& weight, CallSite site = {});
  void accumulate(const at::Tensor& mean_loss, const at::Tensor& weight, CallSite site = {});
  StepResult backward_sum(const at::Tensor& summed_loss, const at::Tensor& weight,
                          CallSite site = {});
  void accumulate_sum(const at::Tensor& summed_loss, const at::Tensor& weight, CallSite site = {});

  /// Collective. Ends the step on a rank that has no more data for it. Step the optimizer as usual.
  StepResult idle(CallSite site = {});

  /// Collective. Scales the gradients so that their 2-norm is at most `max_norm`. Returns the norm
  /// that they had, as a tensor on their device, so that the host does not wait for it.
  at::Tensor clip_grad_norm(double max_norm, CallSite site = {});

  /// The trainable parameters that some rank's backward did not reach in the last step.
  [[nodiscard]] std::vector<UnusedParameter> unused_parameters() const;

  /// The present loss scale; 1 without loss scaling.
  [[nodiscard]] double loss_scale() const;

  /// Collective. Throws on every rank, naming the first parameter or buffer whose bits differ.
  void verify_replicas(CallSite site = {}) const;
  /// The same, where buffers are equal only within `buffer_group`, as with per-node batch norm.
  void verify_replicas(const Group& buffer_group, CallSite site = {}) const;

 private:
  friend struct detail::DataParallelAccess;

  explicit DataParallel(std::shared_ptr<detail::DataParallelImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<detail::DataParallelImpl> impl_;
};

}  // namespace lockstep
