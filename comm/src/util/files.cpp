#include "comm/internal/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>

#include <fmt/format.h>

#include <lockstep/error.h>

namespace lockstep::detail {
namespace {

constexpr std::int64_t kWritebackBytes = 8 << 20;

void sync_folder(const fs::path& folder) {
  const Descriptor descriptor(
      open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network and user-space file systems have no such call for folders.
  if (descriptor.get() < 0 ||
      (fsync(descriptor.get()) != 0 && errno != EINVAL && errno != ENOTSUP)) {
    fail_to("sync", folder);
  }
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) fail_to("create", to);
  sync_folder(to.parent_path());
}

}  // namespace

void fail_to(std::string_view action, const fs::path& path) {
  const int error = errno;
  const bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  throw Error(fmt::format("cannot {} '{}': {}. {}", action, path.string(),
                          std::generic_category().message(error),
                          is_full ? "Free some space, or choose another disk."
                                  : "Check the path, its permissions and the disk."));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

DraftFile::DraftFile(fs::path path, bool creates)
    : path_(std::move(path)),
      owns_(creates),
      descriptor_(
          open(path_.c_str(), O_RDWR | O_CLOEXEC | (creates ? O_CREAT | O_EXCL : 0), 0666)) {
  if (descriptor_.get() < 0) fail_to(creates ? "create" : "open", path_);
}

DraftFile DraftFile::beside(const fs::path& final_path) {
  make_folder(final_path.parent_path());
  return DraftFile(final_path.parent_path() / (".lockstep-partial-" + unique_suffix()));
}

DraftFile::~DraftFile() {
  if (owns_ && process_.is_this_one()) unlink(path_.c_str());
}

void DraftFile::append(std::string_view data) {
  write(appended_, data.data(), std::ssize(data));
  const std::int64_t unsent = appended_ / kWritebackBytes * kWritebackBytes;
  appended_ += std::ssize(data);
  const std::int64_t ready = appended_ / kWritebackBytes * kWritebackBytes - unsent;
  // The disk then works while the rest is written. The final sync reports any error.
  if (ready > 0) sync_file_range(descriptor_.get(), unsent, ready, SYNC_FILE_RANGE_WRITE);
}

void DraftFile::write(std::int64_t offset, const void* data, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = pwrite(descriptor_.get(), static_cast<const char*>(data) + done,
                                 bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail_to("write", path_);
    done += std::max<ssize_t>(count, 0);
  }
}

void DraftFile::read(std::int64_t offset, void* data, std::int64_t bytes) const {
  char* const target = static_cast<char*>(data);
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_.get(), target + done, bytes - done, offset + done);
    if (count == 0) return std::fill(target + done, target + bytes, 0);
    if (count < 0 && errno != EINTR) fail_to("read", path_);
    done += std::max<ssize_t>(count, 0);
  }
}

void DraftFile::sync() const {
  if (fsync(descriptor_.get()) != 0) fail_to("write", path_);
}

void DraftFile::reopen() {
  descriptor_ = Descriptor(open(path_.c_str(), O_RDWR | O_CLOEXEC));
  if (descriptor_.get() < 0) fail_to("open", path_);
}

void DraftFile::publish(const fs::path& final_path) {
  sync();
  if (final_path != path_) rename_durably(path_, final_path);
  owns_ = false;
}

void make_folder(const fs::path& folder) {
  std::error_code ignored;
  if (folder.empty() || fs::is_directory(folder, ignored)) return;
  if (folder.has_relative_path()) make_folder(folder.parent_path());
  if (mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) fail_to("create", folder);
  sync_folder(folder.parent_path());
}

void rename_folder(const fs::path& from, const fs::path& to) {
  sync_folder(from);
  rename_durably(from, to);
}

void replace_file(const fs::path& path, std::string_view content) {
  DraftFile file = DraftFile::beside(path);
  file.append(content);
  file.publish(path);
}

std::string unique_suffix() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace lockstep::detail
