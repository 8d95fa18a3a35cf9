#include "sharding/src/checkpoint/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include <fmt/format.h>
#include <libdeflate.h>

#include "comm/internal/hash.h"
#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

/// A lack of permission or of resources does not mean that the file is damaged.
[[noreturn]] void fail_to_read(const fs::path& path) {
  const int error = errno;
  if (error != ENOENT && error != ENOTDIR && error != ELOOP && error != EIO) fail_to("read", path);
  throw DamagedFile(path, std::generic_category().message(error));
}

}  // namespace

DamagedFile::DamagedFile(const fs::path& file, std::string_view finding)
    : Error(fmt::format("cannot use '{}': {}.", file.string(), quotable(finding))) {}

void Fingerprint::add(std::string_view data) {
  // To libdeflate, a null pointer asks for the initial value.
  if (data.empty()) return;
  bytes += std::ssize(data);
  crc32 = libdeflate_crc32(crc32, data.data(), data.size());
}

// Without O_NONBLOCK, opening a named pipe would wait for ever.
ExistingFile::ExistingFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  struct stat status{};
  if (descriptor_.get() < 0 || fstat(descriptor_.get(), &status) != 0) fail_to_read(path_);
  if (!S_ISREG(status.st_mode)) throw DamagedFile(path_, "it is not a regular file");
  size_ = status.st_size;
  version_ = hash_combine(status.st_dev, status.st_ino);
  for (const std::int64_t part : {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec})
    version_ = hash_combine(version_, part);
  identity_ = hash_combine(hash_combine(version_, status.st_ctim.tv_sec), status.st_ctim.tv_nsec);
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
  std::string chunk;
  while (found.bytes < size_) {
    chunk.resize(std::min(Fingerprint::kChunkBytes, size_ - found.bytes));
    read(found.bytes, std::ssize(chunk), chunk.data());
    found.add(chunk);
  }
  if (found != expected) {
    throw DamagedFile(path_, fmt::format("expected the checksum {:08x}, got {:08x}", expected.crc32,
                                         found.crc32));
  }
}

}  // namespace lockstep::detail
