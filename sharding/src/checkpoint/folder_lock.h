#pragma once

#include <atomic>
#include <memory>

#include "sharding/src/checkpoint/disk.h"

namespace lockstep::detail {

/// Keeps other processes from saving to a folder. It is the system's lock on a file there, so it
/// ends with its process, however that ends. All users within a process share one.
class FolderLock {
 public:
  /// Makes the folder if need be. Throws if another process has the lock.
  static std::shared_ptr<FolderLock> take(const fs::path& folder);
  /// Changes nothing.
  static bool is_taken_by_another(const fs::path& folder);

  explicit FolderLock(const fs::path& file);

  /// How many checkpoints this process has added under it.
  std::atomic<std::int64_t> saves = 0;

 private:
  Descriptor descriptor_;
  bool has_warned_ = false;
};

}  // namespace lockstep::detail
