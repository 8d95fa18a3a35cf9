#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include <lockstep/error.h>

#include "comm/src/util/text.h"

// Files that last through a power cut, and errors that say what the system refused.

namespace lockstep::detail {

namespace fs = std::filesystem;

/// A file is not what was written. The message has no remedy, which depends on the caller.
class DamagedFile : public Error {
 public:
  DamagedFile(const fs::path& file, std::string_view finding);
};

/// What tells a file from a damaged copy.
struct Fingerprint {
  std::int64_t bytes = 0;
  std::uint32_t crc32 = 0;

  void add(std::string_view data);
  bool operator==(const Fingerprint&) const = default;
};

/// An open file or folder.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// A file that did not exist.
class NewFile {
 public:
  explicit NewFile(fs::path path);

  void append(std::string_view data);
  /// Returns once it is on disk.
  Fingerprint finish();

 private:
  fs::path path_;
  Descriptor descriptor_;
  Fingerprint written_;
};

/// A regular file. One that is missing, too short or unreadable in parts counts as damaged.
class ExistingFile {
 public:
  explicit ExistingFile(fs::path path);

  [[nodiscard]] std::int64_t size() const { return size_; }
  void read(std::int64_t offset, std::int64_t count, void* target) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t count) const;
  /// Reads it through.
  void verify(const Fingerprint& expected) const;

 private:
  fs::path path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
};

/// These return once the change is on disk. The first also makes missing parents.
void make_folder(const fs::path& folder);
void rename_folder(const fs::path& from, const fs::path& to);
/// Has `write` make a file under a name of its own, which then takes the place of `path`.
void replace_file(const fs::path& path, const std::function<void(const fs::path&)>& write);

/// Sixteen hex digits, for a name that was never used.
std::string unique_suffix();

/// Throws for the system call that has just failed.
[[noreturn]] void fail_to(std::string_view action, const fs::path& path);

}  // namespace lockstep::detail
