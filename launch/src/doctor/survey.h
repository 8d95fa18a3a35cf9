#pragma once

#include <filesystem>

#include "launch/src/doctor/findings.h"
#include "launch/src/doctor/probes.h"

namespace lockstep::launch {

/// Fills in `findings.machine`, moving no data. False, with a failed check, if the driver or
/// LibTorch does not answer.
bool survey(const Probes& probes, const std::filesystem::path& root, Findings& findings);

struct HostsSurvey {
  /// The fewest that any host has.
  int gpus_per_host;
  /// The mode that a job on them would take.
  detail::LinkMode mode;
};

/// Checks that each host starts a rank with this machine's LibTorch and MPI. Returns nothing if a
/// check failed.
std::optional<HostsSurvey> survey_hosts(const Probes& probes, const Placement& hosts,
                                        Findings& findings);

}  // namespace lockstep::launch
