#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/disk.h"
#include "sharding/src/loss_scaler.h"

namespace lockstep::detail {

/// All of a checkpoint that is not a tensor. docs/checkpoints.md specifies the format.
struct Manifest {
  static constexpr std::string_view kFile = "manifest.json";
  static constexpr std::string_view kModelFile = "model.safetensors";
  static std::string rank_file(std::int64_t rank);

  struct ParameterGroup {
    std::map<std::string, double> options{};
    std::vector<std::string> parameters{};
  };
  struct Optimizer {
    std::string algorithm{};
    std::vector<ParameterGroup> groups{};
  };
  /// What decides the order of samples.
  using Order = std::map<std::string, std::uint64_t>;

  /// Throws `DamagedFile`, or another `Error` if the format is newer than this release.
  static Manifest read(const fs::path& checkpoint);
  void write(const fs::path& checkpoint) const;

  std::int64_t step = 0;
  std::int64_t epoch = 0;
  std::int64_t batch = 0;
  /// Empty if no sampler was given.
  Order sampler{};
  std::vector<Optimizer> optimizers{};
  std::vector<unsigned> scheduler_steps{};
  std::vector<std::optional<LossScaler::State>> loss_scales{};
  Fingerprint model_file{};
  /// The names of files are never taken from the manifest, so it cannot point outside its folder.
  std::vector<Fingerprint> rank_files{};
};

}  // namespace lockstep::detail
