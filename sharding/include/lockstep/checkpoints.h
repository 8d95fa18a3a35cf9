#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <lockstep/data_parallel.h>
#include <lockstep/sampler.h>

namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace lockstep {

namespace detail {
struct Run;
}

/// How far training has come.
struct Progress {
  using Value = std::variant<std::int64_t, double, std::string, at::Tensor>;

  /// The number of steps taken. It names the checkpoint.
  std::int64_t step = 0;
  /// The sampler's position: training goes on with `sampler.epoch(epoch, batch)`.
  std::int64_t epoch = 0;
  std::int64_t batch = 0;
  /// Your own. Rank 0's are saved, and every rank gets them back, with tensors on the CPU.
  std::map<std::string, Value> values{};
};

/// What is saved beside the model. Each object must outlive the last `save` or `resume`. A program
/// that resumes lists them as the one that saved did, or leaves a list empty to do without it.
struct CheckpointOptions {
  /// Their state and options. Each is a `ShardedOptimizer`, SGD, Adam, AdamW, RMSprop or Adagrad.
  std::vector<torch::optim::Optimizer*> optimizers{};
  /// Their step counts, which is all the state that LibTorch's `LRScheduler`s have.
  std::vector<torch::optim::LRScheduler*> schedulers{};
  /// The state of their loss scaling.
  std::vector<DataParallel*> loss_scales{};
  /// If set, `resume` refuses a position that was counted in another order of samples.
  const Sampler* sampler = nullptr;
  /// How many checkpoints to keep.
  std::int64_t keep = 2;
};

/// The checkpoints of one training run, in a folder that every rank can reach.
///
///     lockstep::Checkpoints checkpoints("run", *model, world, {.optimizers = {&optimizer}});
///     std::int64_t step = checkpoints.resume().value_or(lockstep::Progress{}).step;
///     ...
///     checkpoints.save({.step = step});
///
/// Any number of ranks can resume what any other saved, with the optimizer sharded or not. The same
/// number goes on bit for bit, random draws included. No rank holds more optimizer state than it
/// does in training.
class LOCKSTEP_API Checkpoints {
 public:
  /// Collective. Does not touch the folder.
  Checkpoints(std::filesystem::path folder, const torch::nn::Module& model, const Group& group,
              const CheckpointOptions& options = {}, CallSite site = {});
  Checkpoints(std::filesystem::path folder, const torch::jit::Module& model, const Group& group,
              const CheckpointOptions& options = {}, CallSite site = {});
  /// The parameters are named by their positions: "0", "1" and so on.
  Checkpoints(std::filesystem::path folder, const std::vector<at::Tensor>& parameters,
              const Group& group, const CheckpointOptions& options = {}, CallSite site = {});

  Checkpoints(Checkpoints&&) noexcept;
  Checkpoints& operator=(Checkpoints&&) noexcept;
  ~Checkpoints();

  /// Collective, between steps. Returns the new checkpoint's folder once all of it is on disk. A
  /// crash or an error before that leaves the earlier checkpoints as they were. It refuses to save
  /// a step before the newest in the folder, since `resume` would not find it.
  std::filesystem::path save(const Progress& progress, CallSite site = {});

  /// Collective. Loads the newest checkpoint, or returns nothing if there is none. A damaged one is
  /// passed over with a warning. If all are damaged, or the newest sound one does not fit this
  /// program, it throws on every rank and changes nothing.
  std::optional<Progress> resume(CallSite site = {});

 private:
  std::unique_ptr<detail::Run> run_;
};

}  // namespace lockstep
