#pragma once

#include <filesystem>

#include "launch/src/doctor/findings.h"
#include "launch/src/doctor/probes.h"

namespace lockstep::launch {

/// Fills in `findings.machine`, moving no data. False, with a failed check, if the driver or
/// LibTorch does not answer.
bool survey(const Probes& probes, const std::filesystem::path& root, Findings& findings);

}  // namespace lockstep::launch
