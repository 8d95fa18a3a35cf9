#pragma once

#include <filesystem>

#include "launch/src/doctor/findings.h"
#include "launch/src/doctor/probes.h"

namespace lockstep::launch {

/// Fills in `findings.machine`, moving no data. False, with a failed check, if the driver or
/// LibTorch does not answer.
bool survey(const Probes& probes, const std::filesystem::path& root, Findings& findings);

/// Checks that each host starts a rank with this machine's LibTorch and MPI. Returns the fewest
/// GPUs that any has, or nothing if a check failed.
std::optional<int> survey_hosts(const Probes& probes, const Placement& hosts, Findings& findings);

}  // namespace lockstep::launch
