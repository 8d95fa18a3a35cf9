#pragma once

#include <cstdint>
#include <filesystem>

namespace lockstep::detail {

/// A file under a temporary name, which several ranks may write to at different places. The rank
/// that created it removes it, unless it was published. Failures throw an `Error` with the path.
class DraftFile {
 public:
  DraftFile(std::filesystem::path path, bool creates);
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;
  ~DraftFile();

  void write(std::int64_t offset, const void* data, std::int64_t bytes) const;
  /// What lies past the end, or was never written, reads as zeros.
  void read(std::int64_t offset, void* data, std::int64_t bytes) const;
  /// Makes this rank's writes durable, and visible to other machines.
  void sync() const;
  /// Opens the file anew, which on a network file system shows what others have synced.
  void reopen();
  /// Gives the file its final name, in one step.
  void publish(const std::filesystem::path& name);

 private:
  [[noreturn]] void fail(const char* action) const;

  std::filesystem::path path_;
  bool owns_;
  int descriptor_;
};

}  // namespace lockstep::detail
