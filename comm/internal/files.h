#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "comm/internal/owner_process.h"

// Files that last through a power cut, and errors that say what the system refused.

namespace lockstep::detail {

namespace fs = std::filesystem;

/// Throws for the system call that has just failed.
[[noreturn]] void fail_to(std::string_view action, const fs::path& path);

/// Owns a file descriptor, or a negative number.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// A file that is being written. Whoever created it removes it again, unless it is published.
class DraftFile {
 public:
  /// Several processes may open one file, and write to different places.
  explicit DraftFile(fs::path path, bool creates = true);
  /// A new file under a hidden name, in the folder of `final_path`, which is made if need be.
  static DraftFile beside(const fs::path& final_path);
  ~DraftFile();

  void append(std::string_view data);
  void write(std::int64_t offset, const void* data, std::int64_t bytes) const;
  /// What lies past the end, or was never written, reads as zeros.
  void read(std::int64_t offset, void* data, std::int64_t bytes) const;
  /// Makes this process's writes durable, and visible to other machines.
  void sync() const;
  /// Opens the file anew, which on a network file system shows what others have synced.
  void reopen();
  /// Puts the whole file on disk, in place of any other of this name, in one step.
  void publish(const fs::path& final_path);

 private:
  fs::path path_;
  bool owns_;
  OwnerProcess process_;
  Descriptor descriptor_;
  std::int64_t appended_ = 0;
};

/// These return once the change is on disk. The first also makes missing parents.
void make_folder(const fs::path& folder);
void rename_folder(const fs::path& from, const fs::path& to);
void replace_file(const fs::path& path, std::string_view content);

/// Sixteen hex digits, for a name that was never used.
std::string unique_suffix();

}  // namespace lockstep::detail
