#pragma once

#include <memory>
#include <optional>

#include <lockstep/checkpoints.h>

#include "sharding/src/checkpoint/checkpoint_directory.h"
#include "sharding/src/checkpoint/model_state.h"

namespace lockstep::detail {

/// The state behind `Checkpoints`: what a training run consists of, and where it is kept. All its
/// calls are collective.
class Run {
 public:
  enum class Which { newest, best };

  Run(fs::path folder, ModelView model, const Group& group, const CheckpointOptions& options,
      CallSite site);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  fs::path save(const Progress& progress, const CollectiveCall& call);
  void save_async(const Progress& progress, CollectiveCall call);
  std::optional<fs::path> wait();
  std::optional<Progress> resume(Which which, CollectiveCall call);

 private:
  /// All that a save writes.
  struct Snapshot {
    Manifest manifest{};
    /// Empty but on rank 0.
    std::vector<NamedTensor> model{};
    std::set<std::string> buffer_names{};
    RankContents own{};
  };
  /// All that a resume has read and checked.
  struct Staged;

  /// Reads the model again. Throws on every rank unless all have the same, and it can be saved.
  /// Returns a manifest of the optimizers, schedulers, loss scales and sampler.
  [[nodiscard]] Manifest describe(CollectiveCall call);
  /// Its tensors are those of the run, and not copies.
  [[nodiscard]] Snapshot gather_snapshot(const Progress& progress, CollectiveCall call);
  /// Uses nothing of the run but its directory and options, so it may run during training.
  fs::path write(Snapshot snapshot, CheckedGroup& group, CollectiveCall call);
  /// Changes nothing.
  void stage(const fs::path& checkpoint, const Manifest& saved, bool seeded_alike, Staged& staged);

  std::shared_ptr<CheckedGroup> group_;
  CheckpointOptions options_;
  CheckpointDirectory directory_;
  ModelState model_;
  /// The same ranks, for the calls of a save in the background.
  std::shared_ptr<CheckedGroup> background_;
  /// Waits for the save in the background. Null if there is none.
  std::function<void()> pending_;
  OwnerProcess process_;
  fs::path saved_in_background_;
  bool has_warned_of_weights_ = false;
  bool has_had_score_ = false;
  std::int64_t saves_ = 0;
};

}  // namespace lockstep::detail
