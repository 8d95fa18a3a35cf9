#pragma once

#include "launch/src/hosts.h"
#include "launch/src/processes.h"

namespace lockstep::launch {

struct RunOptions {
  PlacementOptions placement{};
  /// "NAME" or "NAME=VALUE", for every rank.
  Arguments variables{};
  /// 0 leaves it to the program.
  double timeout_seconds = 0;
  double grace_seconds = 3;
  int max_restarts = 0;
  bool share_gpus = false;
  bool tag_output = false;
  std::string log_dir{};
  std::string profile_dir{};
  bool dry_run = false;
  /// The launcher's parent, if the job is to stop when that process dies; else 0.
  int ends_with = 0;
  /// Unset: by mpirun if there are other hosts, or if the program links MPI.
  std::optional<bool> by_mpirun{};
  Arguments program{};
};

/// Runs a job, and returns its exit status. Throws, in one line, if it cannot be started.
int run(const RunOptions& options);

}  // namespace lockstep::launch
