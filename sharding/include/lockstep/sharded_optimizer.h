#pragma once

#include <memory>
#include <vector>

#include <torch/optim/optimizer.h>

#include <lockstep/data_parallel.h>

namespace lockstep {

namespace detail {
class ShardedOptimizerImpl;
struct OptimizerAdapter;
}  // namespace detail

struct ShardedOptimizerOptions {
  /// Leaves the whole gradient on every rank, for code that reads or edits `grad()`. Between GPUs,
  /// a step then sends 50% more.
  bool whole_gradients = false;
};

/// LibTorch's SGD, Adam, AdamW, RMSprop or Adagrad, with 1/N of its state on each of N ranks.
///
///     lockstep::ShardedOptimizer optimizer(parallel, model->parameters(), AdamWOptions(1e-3));
///
/// The type of the options chooses the algorithm, and the weights are those that it would give.
/// Parameter groups and learning-rate schedulers work as usual. A parameter takes no state until it
/// has a gradient. Half and bfloat16 parameters are updated through float master weights.
///
/// While it lives, the `grad()` of its parameters holds this rank's part of the gradient, and zeros
/// elsewhere. Clip with `DataParallel::clip_grad_norm`: after any other edit, `step` throws.
/// Destroy it before another optimizer takes over its parameters.
class LOCKSTEP_API ShardedOptimizer final : public torch::optim::Optimizer {
 public:
  /// Collective. The parameters are some or all of those of `parallel`, which must outlive the last
  /// `step`.
  ShardedOptimizer(DataParallel& parallel, std::vector<at::Tensor> parameters,
                   const torch::optim::OptimizerOptions& defaults,
                   const ShardedOptimizerOptions& options = {}, CallSite site = {});
  ShardedOptimizer(DataParallel& parallel,
                   const std::vector<torch::optim::OptimizerParamGroup>& groups,
                   const torch::optim::OptimizerOptions& defaults,
                   const ShardedOptimizerOptions& options = {}, CallSite site = {});

  ShardedOptimizer(ShardedOptimizer&&) noexcept;
  ShardedOptimizer& operator=(ShardedOptimizer&&) noexcept;
  /// Drops the partial gradients. Later steps of the `DataParallel` give whole ones again.
  ~ShardedOptimizer() override;

  /// Collective, so idle ranks call it too. Afterwards every rank has all the new weights.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// These throw, since no rank has the whole state. Use `Checkpoints`. The entries of `state()`
  /// are empty, and erasing one resets its parameter's state.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct detail::OptimizerAdapter;

  std::unique_ptr<detail::ShardedOptimizerImpl> impl_;
};

}  // namespace lockstep
