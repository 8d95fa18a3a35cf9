#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/disk.h"

namespace lockstep::detail {

/// The folder that holds a run's checkpoints. One is written as a draft, and appears by one rename.
/// Only rank 0 changes the folder.
class Shelf {
 public:
  struct Item {
    std::int64_t step;
    /// Tells apart saves of one step, so that none has to make way before the next is complete.
    std::int64_t repeat;

    [[nodiscard]] std::string name() const;
    auto operator<=>(const Item&) const = default;
  };

  explicit Shelf(fs::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  /// All that is named like a checkpoint, newest first.
  [[nodiscard]] std::vector<Item> list() const;
  /// It then neither counts among those that are kept, nor keeps an earlier step from being saved.
  void note_damaged(const Item& item) { damaged_.insert(item); }

  /// Clears away the drafts of saves that crashed, and returns the name of a new one.
  [[nodiscard]] std::string begin_draft(std::int64_t step) const;
  void discard_draft(const std::string& draft) const;
  /// Returns the checkpoint's name.
  [[nodiscard]] std::string publish(const std::string& draft, std::int64_t step);
  /// Removes the checkpoints that are older than the last `keep` up to `step`. Does not throw.
  void prune(std::int64_t step, std::int64_t keep) const;

 private:
  fs::path folder_;
  std::set<Item> damaged_;
};

}  // namespace lockstep::detail
