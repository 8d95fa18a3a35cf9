#include "metrics/src/predictions/draft_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include <fmt/format.h>

#include <lockstep/error.h>

namespace lockstep::detail {

DraftFile::DraftFile(std::filesystem::path path, bool creates)
    : path_(std::move(path)),
      owns_(creates),
      descriptor_(
          open(path_.c_str(), O_RDWR | O_CLOEXEC | (creates ? O_CREAT | O_EXCL : 0), 0666)) {
  if (descriptor_ < 0) fail(creates ? "create" : "open");
}

DraftFile::~DraftFile() {
  close(descriptor_);
  if (owns_) unlink(path_.c_str());
}

void DraftFile::fail(const char* action) const {
  const int error = errno;
  throw Error(
      fmt::format("cannot {} {}: {}. Choose a folder that every rank can write to, and that "
                  "has room.",
                  action, path_.string(), std::generic_category().message(error)));
}

void DraftFile::write(std::int64_t offset, const void* data, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail("write");
    done += std::max<ssize_t>(count, 0);
  }
}

void DraftFile::read(std::int64_t offset, void* data, std::int64_t bytes) const {
  char* const target = static_cast<char*>(data);
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, target + done, bytes - done, offset + done);
    if (count == 0) return std::fill(target + done, target + bytes, 0);
    if (count < 0 && errno != EINTR) fail("read");
    done += std::max<ssize_t>(count, 0);
  }
}

void DraftFile::sync() const {
  if (fsync(descriptor_) != 0) fail("write");
}

void DraftFile::reopen() {
  close(descriptor_);
  descriptor_ = open(path_.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor_ < 0) fail("open");
}

void DraftFile::publish(const std::filesystem::path& name) {
  sync();
  if (std::rename(path_.c_str(), name.c_str()) != 0) fail("rename");
  owns_ = false;
}

}  // namespace lockstep::detail
