#pragma once

#include <string>

#include "launch/src/doctor/findings.h"

namespace lockstep::launch {

/// For a person.
std::string report_text(const Findings& findings);

/// One line, with the keys `ok`, `gpus`, `plan` and `checks`.
std::string report_json(const Findings& findings);

}  // namespace lockstep::launch
