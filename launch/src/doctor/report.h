#pragma once

#include <string>

#include "launch/src/doctor/findings.h"
#include "launch/src/hosts.h"

namespace lockstep::launch {

/// For a person.
std::string report_text(const Findings& findings);

/// One line, with the keys `ok`, `gpus`, `plan` and `checks`.
std::string report_json(const Findings& findings);

/// The doctor's report, with the versions and settings that a bug report needs. It has placeholders
/// for the user, the home folder, this host and `hosts`, and the GPUs' identifiers.
std::string bug_report(const Findings& findings, const std::string& version,
                       const Placement& hosts);

}  // namespace lockstep::launch
