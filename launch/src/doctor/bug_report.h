#pragma once

#include <string>

#include "launch/src/doctor/findings.h"
#include "launch/src/hosts.h"

namespace lockstep::launch {

/// The doctor's report, with the versions and settings that a bug report needs. It has placeholders
/// for the user, the home folder, this host and `hosts`, and the GPUs' identifiers.
std::string bug_report(const Findings& findings, const std::string& version,
                       const Placement& hosts);

}  // namespace lockstep::launch
