#pragma once

#include <filesystem>
#include <string>

namespace lockstep::launch {

/// The folder of `lockstep run --profile`, with a hidden one in it for what the ranks leave.
class ProfileFolder {
 public:
  /// Makes both, and tells the ranks, of one start of the job. Throws if it cannot.
  explicit ProfileFolder(const std::string& folder);
  ProfileFolder(const ProfileFolder&) = delete;
  ProfileFolder& operator=(const ProfileFolder&) = delete;
  ~ProfileFolder();

  /// After the job: writes summary.json and trace.json, and prints the table, or why there is none.
  void report(int ranks) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path parts_;
};

}  // namespace lockstep::launch
