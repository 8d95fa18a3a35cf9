#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <lockstep/data_parallel.h>
#include <lockstep/sampler.h>
#include <lockstep/state_dict.h>

namespace torch::optim {
class LRScheduler;
class Optimizer;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

namespace lockstep {

namespace detail {
class Run;
}

/// How far training has come.
struct Progress {
  using Value = StateValue;

  /// The number of steps taken. It names the checkpoint.
  std::int64_t step = 0;
  /// The sampler's position: training goes on with `sampler.epoch(epoch, batch)`.
  std::int64_t epoch = 0;
  std::int64_t batch = 0;
  /// Your own. Rank 0's are saved, and every rank gets them back, with tensors on the CPU.
  StateDict values{};
};

/// Refers to an object whose state a checkpoint keeps: a plateau scheduler, a metric, or your own.
/// Yours has one of these two pairs of members:
///
///     StateDict state_dict();                 void load_state_dict(const StateDict&);
///     StateDict state_dict(const Group&);     void load_state_dict(const StateDict&, const
///     Group&);
///
/// The second `state_dict` may be collective. If ranks give different states, each gets its own
/// back, and another number of ranks cannot resume them.
struct LOCKSTEP_API Stateful {
  // NOLINTBEGIN(google-explicit-constructor): a pointer stands for a reference to its object.
  Stateful(torch::optim::ReduceLROnPlateauScheduler* scheduler);

  template <class T>
    requires requires(T& object) { object.load_state_dict(object.state_dict()); } ||
             requires(T& object, const Group& group) {
               object.load_state_dict(object.state_dict(group), group);
             }
  Stateful(T* object) {
    if (object == nullptr) return;
    if constexpr (requires { object->state_dict(); }) {
      save = [object](const Group& /*group*/) { return object->state_dict(); };
      load = [object](const StateDict& state, const Group& /*group*/) {
        object->load_state_dict(state);
      };
    } else {
      save = [object](const Group& group) { return object->state_dict(group); };
      load = [object](const StateDict& state, const Group& group) {
        object->load_state_dict(state, group);
      };
    }
  }
  // NOLINTEND(google-explicit-constructor)

  std::function<StateDict(const Group&)> save;
  std::function<void(const StateDict&, const Group&)> load;
};

/// Which checkpoint is the best.
struct KeepBest {
  /// The number in `Progress::values` that is the score. A checkpoint may go without it.
  std::string value;
  /// For a loss or an error rate.
  bool lowest = false;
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
  /// How many of the run's newest checkpoints to keep. The last one with finite weights stays too.
  std::int64_t keep = 2;
  /// Also keeps the one with the best score, and of equal ones the first.
  std::optional<KeepBest> keep_best{};
  /// By any names: `{{"plateau", &scheduler}, {"accuracy", &metric}}`.
  std::map<std::string, Stateful> objects{};
  /// Leaves out the frozen parameters and the buffers that are as they were when this object was
  /// made or resumed, such as the base of a LoRA model. `resume` checks that the model has those.
  /// Batch norm's running statistics are always saved.
  bool trainable_only = false;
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
  /// Collective. Does not touch the folder. A TorchScript model then runs without TorchScript's
  /// optimiser, whose rounding depends on how long the process has run.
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
  /// a step before the newest in the folder, since `resume` would not find it, and replicas that a
  /// `DataParallel` expects to be the same and that are not.
  ///
  /// The first save locks the folder against other jobs' saves, for as long as this object lives.
  /// Only checkpoints of the run that it began or resumed are ever removed.
  std::filesystem::path save(const Progress& progress, CallSite site = {});

  /// Collective. As `save`, but returns once the state has been copied to host memory, and writes
  /// it in the background. The next call of this object waits for that, and throws its error.
  void save_async(const Progress& progress, CallSite site = {});
  /// Collective. Returns the folder of the last `save_async` once it is on disk, or nothing if no
  /// save is left to wait for. The destructor waits too, but can only print an error.
  std::optional<std::filesystem::path> wait();

  /// Collective. Loads the newest checkpoint, or returns nothing if there is none. A damaged one is
  /// skipped with a warning. If all are damaged, or the newest intact one does not fit this
  /// program, it throws on every rank and changes nothing.
  ///
  /// What the run froze or unfroze after this object was made, and the parameter groups that it
  /// added, are restored.
  std::optional<Progress> resume(CallSite site = {});
  /// Collective. The same for the best checkpoint by `keep_best`.
  std::optional<Progress> resume_best(CallSite site = {});

 private:
  std::unique_ptr<detail::Run> run_;
};

}  // namespace lockstep
