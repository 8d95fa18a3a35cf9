#pragma once

#include <filesystem>
#include <string>

#include <nlohmann/json.hpp>

// For tests that start programs and read what they print.

namespace lockstep::testing {

struct Outcome {
  int status;
  std::string out;
  std::string err;
  /// What the mock GPUs printed.
  std::string mock;

  /// The last line of standard output.
  [[nodiscard]] nlohmann::json json() const;
};

/// Runs a shell command with the built programs on its PATH. At the deadline it is ended, and its
/// status is 124. The test fails if the mock GPUs complain. LOCKSTEP_TEST_START may hold a flag for
/// each `lockstep run` in it.
Outcome run(const std::string& command, int deadline_seconds = 120);

/// As `run`. The test fails unless the processes that the command started are gone soon after it,
/// and with them Open MPI's shared-memory files.
Outcome run_leaving_nothing(const std::string& command, int deadline_seconds = 120);

std::string host_name();

/// The start of a command that gives what follows a machine with these GPUs (see MOCK_CUDA_GPUS),
/// with `home` for its verdict and no NCCL settings of the user's. Every build has their NVML.
std::string with_mock_gpus(std::string_view gpus, const std::string& home);

/// The start of a command that runs what follows with a /dev/shm of 64 MB, as Docker gives.
std::string with_small_shm();

/// How often `part` occurs in `text`.
int occurrences(std::string_view text, std::string_view part);

/// A fresh folder, removed with everything in it.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] std::string path() const { return path_; }
  /// Makes a file and its folders, and returns its path.
  std::string write(const std::string& name, std::string_view content) const;

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep::testing
