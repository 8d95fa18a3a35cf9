#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/internal/launcher/inventory.h"
#include "comm/internal/launcher/link_mode.h"

namespace lockstep::launch {

/// The versions that the probe, and so a user's program, is built with.
struct Software {
  std::string libtorch = "unknown";
  std::string cuda = "unknown";
  std::string mpi = "unknown";
};

struct Machine {
  detail::Inventory inventory;
  Software software;
  /// The GPUs that LibTorch sees, in its order.
  std::vector<std::string> uuids;
  int cores = 0;
  /// What may stand in the way, such as an IOMMU that translates addresses.
  std::vector<std::string> hints;
};

struct Check {
  std::string name;
  bool ok = false;
  std::string detail{};
  /// Empty where the check passed.
  std::string remedy{};
};

/// The seconds of an all_reduce, by its bytes.
using Timings = std::map<std::int64_t, double>;

/// Staging beside the mode that has passed.
struct Comparison {
  Timings nccl;
  /// Empty if it failed, and then `failure` says how.
  Timings staging{};
  std::string failure{};
  /// The size from which staging is clearly the faster at all sizes.
  std::optional<std::int64_t> staging_from{};
};

/// A way for tensors to travel that has passed every check.
struct WorkingLink {
  /// Unset for the host path, where there is no GPU.
  std::optional<detail::LinkMode> mode;
  /// Why no faster mode.
  std::string reason;
  int ranks = 0;
  /// At each size, of the back end that a job would use.
  Timings timings;
  /// What a program that `lockstep run` does not start needs in its environment.
  detail::Settings settings{};

  /// The size of a large all_reduce, divided by its time.
  [[nodiscard]] double bytes_per_second() const {
    return static_cast<double>(timings.rbegin()->first) / timings.rbegin()->second;
  }
};

struct Findings {
  Machine machine;
  std::vector<Check> checks;
  bool spans_hosts = false;
  bool copies_are_wrong = false;
  std::optional<WorkingLink> link;
  std::optional<Comparison> comparison;
  /// What became of the verdict.
  std::vector<std::string> notes;

  [[nodiscard]] bool ok() const { return link && !copies_are_wrong; }
};

}  // namespace lockstep::launch
