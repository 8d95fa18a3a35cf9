#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <lockstep/checkpoints.h>

#include "sharding/src/checkpoint/folder_lock.h"
#include "sharding/src/checkpoint/manifest.h"

namespace lockstep::detail {

/// The folder that holds a run's checkpoints. One is written as a draft, and appears by one rename.
/// Only rank 0 changes the folder.
class CheckpointDirectory {
 public:
  struct Item {
    std::int64_t step;
    /// Tells apart saves of one step, so that none has to be removed before the next is complete.
    std::int64_t repeat;

    [[nodiscard]] std::string name() const;
    auto operator<=>(const Item&) const = default;
  };

  /// The run that a job has begun or resumed.
  struct Lineage {
    std::optional<std::string> run;
    Item newest{-1, 0};
    /// What other jobs have saved since.
    std::set<Item> foreign;
  };

  /// `model` is one of the model's tensors, or undefined. A later `CheckpointDirectory` of this
  /// process for the same folder and tensor continues the same run.
  CheckpointDirectory(fs::path folder, const at::Tensor& model);

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  /// All that is named like a checkpoint, newest first.
  [[nodiscard]] std::vector<Item> list() const;
  /// Those that have the score, best first, and of equal ones the oldest.
  [[nodiscard]] std::vector<Item> list_by(const KeepBest& best) const;
  /// It then neither counts among those that are kept, nor keeps an earlier step from being saved.
  void note_damaged(const Item& item) { damaged_.insert(item); }
  /// Lets `prune` remove that run's checkpoints, up to the `newest` that there is now.
  void continue_run(const std::string& run, const Item& newest);

  /// Locks the folder, clears away the drafts of saves that crashed, and returns a new one's name.
  [[nodiscard]] std::string begin_draft(std::int64_t step);
  void discard_draft(const std::string& draft) const;
  /// Records the run in the manifest and writes it. Returns the checkpoint's name.
  [[nodiscard]] std::string publish(const std::string& draft, Manifest& manifest);
  /// Removes the run's checkpoints up to `step`, but for the last `keep`, the last finite one and
  /// the best. Does not throw.
  void prune(std::int64_t step, std::int64_t keep, const std::optional<KeepBest>& best);

 private:
  /// Changes when anyone adds or removes an entry of the folder.
  using Stamp = std::pair<fs::file_time_type, std::int64_t>;
  struct Known {
    bool was_read = false;
    /// Unset without a valid manifest.
    std::optional<Manifest::Retention> retention{};
  };

  [[nodiscard]] Stamp stamp() const;
  /// Lists the folder again, unless only this object has changed it, so that a save takes no longer
  /// for the many that are kept.
  void catch_up();

  fs::path folder_;
  std::shared_ptr<Lineage> lineage_;
  std::shared_ptr<FolderLock> lock_;
  std::map<Item, Known, std::greater<>> known_;
  std::optional<Stamp> known_at_;
  std::set<Item> damaged_;
};

}  // namespace lockstep::detail
