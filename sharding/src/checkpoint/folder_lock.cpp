#include "sharding/src/checkpoint/folder_lock.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <map>
#include <mutex>

#include <fmt/format.h>

#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

constexpr std::string_view kLockFile = ".lockstep-lock";
constexpr struct flock kWholeFile{
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 0, .l_pid = 0};

/// By device and inode. Closing any descriptor of a file ends the process's lock on it, so each is
/// opened once.
struct HeldLocks {
  std::mutex mutex;
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<FolderLock>> by_file;

  std::shared_ptr<FolderLock> find(const fs::path& file) {
    struct stat status{};
    if (stat(file.c_str(), &status) != 0) return nullptr;
    const auto found = by_file.find({status.st_dev, status.st_ino});
    return found == by_file.end() ? nullptr : found->second.lock();
  }
};

HeldLocks& held_locks() {
  // Never destroyed, since a save may end in the background as the process does.
  static auto* const instance = new HeldLocks;
  return *instance;
}

}  // namespace

FolderLock::FolderLock(const fs::path& file)
    : descriptor_(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (descriptor_.get() < 0) fail_to("create", file);
}

std::shared_ptr<FolderLock> FolderLock::take(const fs::path& folder) {
  const fs::path file = folder / kLockFile;
  const std::scoped_lock guard(held_locks().mutex);
  std::shared_ptr<FolderLock> lock = held_locks().find(file);
  if (!lock) {
    make_folder(folder);
    lock = std::make_shared<FolderLock>(file);
    struct stat status{};
    if (fstat(lock->descriptor_.get(), &status) != 0) fail_to("lock", file);
    std::erase_if(held_locks().by_file, [](const auto& item) { return item.second.expired(); });
    held_locks().by_file[{status.st_dev, status.st_ino}] = lock;
  }
  // Each time, since the program may have ended it by copying the folder.
  struct flock request = kWholeFile;
  if (fcntl(lock->descriptor_.get(), F_SETLK, &request) == 0) return lock;
  if (errno == EACCES || errno == EAGAIN) {
    fcntl(lock->descriptor_.get(), F_GETLK, &request);
    throw Error(fmt::format(
        "expected '{}' to be free, got it locked by another job that saves there (process {} on "
        "its machine). End that job, or save to another folder.",
        folder.string(), request.l_pid));
  }
  if (!std::exchange(lock->has_warned_, true)) {
    notify(fmt::format("cannot lock '{}': {}. See that no other job saves there.", folder.string(),
                       std::generic_category().message(errno)));
  }
  return lock;
}

bool FolderLock::is_taken_by_another(const fs::path& folder) {
  const fs::path file = folder / kLockFile;
  const std::scoped_lock guard(held_locks().mutex);
  if (held_locks().find(file)) return false;
  const Descriptor descriptor(open(file.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct flock request = kWholeFile;
  return fcntl(descriptor.get(), F_GETLK, &request) == 0 && request.l_type != F_UNLCK;
}

}  // namespace lockstep::detail
