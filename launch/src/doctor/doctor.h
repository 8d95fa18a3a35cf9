#pragma once

#include <filesystem>
#include <iosfwd>

#include "launch/src/hosts.h"
#include "launch/src/processes.h"

namespace lockstep::launch {

struct DoctorOptions {
  /// By default a rank for each GPU. There are always at least 2.
  PlacementOptions placement{};
  bool try_p2p = false;
  int deadline_seconds = 120;
  bool json = false;
  /// Where to write a report for a bug; empty for none.
  std::string report{};
};

/// What the doctor examines.
struct DoctorTarget {
  /// The program of ranks/probe.cpp.
  Arguments probe;
  /// The folder that holds `sys` and `dev`.
  std::filesystem::path root = "/";
  std::string version = "unknown";
};

/// Tests the machine, writes a report and stores the verdict. Whatever touches a driver runs in a
/// child process under a deadline. Returns the exit status: 0 if all is well, 1 if no mode works,
/// and 2 if one does but direct copies between GPUs are wrong.
int doctor(const DoctorOptions& options, const DoctorTarget& target, std::ostream& out);

}  // namespace lockstep::launch
