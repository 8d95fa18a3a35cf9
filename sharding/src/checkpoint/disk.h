#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <lockstep/error.h>

#include "comm/internal/files.h"

namespace lockstep::detail {

/// A file is not what was written. The message has no remedy, which depends on the caller.
class DamagedFile : public Error {
 public:
  DamagedFile(const fs::path& file, std::string_view finding);
};

/// What tells a file from a damaged copy.
struct Fingerprint {
  /// A chunk of this size is still in the cache when it is added, after its read or write.
  static constexpr std::int64_t kChunkBytes = 256 << 10;

  std::int64_t bytes = 0;
  std::uint32_t crc32 = 0;

  void add(std::string_view data);
  bool operator==(const Fingerprint&) const = default;
};

/// A regular file. One that is missing, too short or unreadable in parts counts as damaged.
class ExistingFile {
 public:
  explicit ExistingFile(fs::path path);

  [[nodiscard]] std::int64_t size() const { return size_; }
  /// A hash that changes when the file is written or replaced, and not with its owner or its links.
  [[nodiscard]] std::uint64_t version() const { return version_; }
  /// Also covers a time that no program can set, so that it can be compared between machines.
  [[nodiscard]] std::uint64_t identity() const { return identity_; }
  void read(std::int64_t offset, std::int64_t count, void* target) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t count) const;
  /// Reads it through.
  void verify(const Fingerprint& expected) const;

 private:
  fs::path path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
  std::uint64_t version_ = 0;
  std::uint64_t identity_ = 0;
};

}  // namespace lockstep::detail
