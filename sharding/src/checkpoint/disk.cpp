#include "sharding/src/checkpoint/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <zlib.h>

namespace lockstep::detail {
namespace {

constexpr std::int64_t kChunkBytes = 1 << 20;

std::string words_for(int error) {
  return std::generic_category().message(error);
}

/// A lack of permission or of resources says nothing against the file.
[[noreturn]] void fail_to_read(const fs::path& path) {
  const int error = errno;
  if (error != ENOENT && error != ENOTDIR && error != ELOOP && error != EIO) fail_to("read", path);
  throw DamagedFile(path, words_for(error));
}

void sync_folder(const fs::path& folder) {
  const Descriptor descriptor(
      open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network and user-space file systems have no such call for folders.
  if (descriptor.get() < 0 ||
      (fsync(descriptor.get()) != 0 && errno != EINVAL && errno != ENOTSUP)) {
    fail_to("sync", folder);
  }
}

}  // namespace

void fail_to(std::string_view action, const fs::path& path) {
  const int error = errno;
  const bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  throw Error(fmt::format("cannot {} '{}': {}. {}", action, path.string(), words_for(error),
                          is_full ? "Free some space, or choose another disk."
                                  : "Check the path, its permissions and the disk."));
}

DamagedFile::DamagedFile(const fs::path& file, std::string_view finding)
    : Error(fmt::format("cannot use '{}': {}.", file.string(), quotable(finding))) {}

void Fingerprint::add(std::string_view data) {
  // To zlib, a null pointer asks for the initial value.
  if (data.empty()) return;
  bytes += std::ssize(data);
  crc32 = crc32_z(crc32, reinterpret_cast<const Bytef*>(data.data()), data.size());
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

NewFile::NewFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_.get() < 0) fail_to("create", path_);
}

void NewFile::append(std::string_view data) {
  while (!data.empty()) {
    const ssize_t count =
        write(descriptor_.get(), data.data(), std::min<std::size_t>(data.size(), kChunkBytes));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write", path_);
    written_.add(data.substr(0, count));
    data.remove_prefix(count);
  }
}

Fingerprint NewFile::finish() {
  if (fsync(descriptor_.get()) != 0) fail_to("write", path_);
  return written_;
}

// Without O_NONBLOCK, opening a named pipe would wait for ever.
ExistingFile::ExistingFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  struct stat status{};
  if (descriptor_.get() < 0 || fstat(descriptor_.get(), &status) != 0) fail_to_read(path_);
  if (!S_ISREG(status.st_mode)) throw DamagedFile(path_, "it is not a regular file");
  size_ = status.st_size;
}

void ExistingFile::read(std::int64_t offset, std::int64_t count, void* target) const {
  for (std::int64_t done = 0; done < count;) {
    const ssize_t got =
        pread(descriptor_.get(), static_cast<char*>(target) + done, count - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_to_read(path_);
    if (got == 0) {
      throw DamagedFile(
          path_, fmt::format("expected at least {} bytes, got {}", offset + count, offset + done));
    }
    done += got;
  }
}

std::string ExistingFile::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, count, bytes.data());
  return bytes;
}

void ExistingFile::verify(const Fingerprint& expected) const {
  if (size_ != expected.bytes) {
    throw DamagedFile(path_, fmt::format("expected {} bytes, got {}", expected.bytes, size_));
  }
  Fingerprint found;
  while (found.bytes < size_)
    found.add(read(found.bytes, std::min(kChunkBytes, size_ - found.bytes)));
  if (found != expected) {
    throw DamagedFile(path_, fmt::format("expected the checksum {:08x}, got {:08x}", expected.crc32,
                                         found.crc32));
  }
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
  if (rename(from.c_str(), to.c_str()) != 0) fail_to("create", to);
  sync_folder(to.parent_path());
}

void replace_file(const fs::path& path, const std::function<void(const fs::path&)>& write) {
  make_folder(path.parent_path());
  const fs::path draft = path.parent_path() / (".lockstep-partial-" + unique_suffix());
  const auto clean_up = c10::make_scope_exit([&] { unlink(draft.c_str()); });
  write(draft);
  if (rename(draft.c_str(), path.c_str()) != 0) fail_to("create", path);
  sync_folder(path.parent_path());
}

std::string unique_suffix() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace lockstep::detail
