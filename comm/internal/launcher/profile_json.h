#pragma once

#include <nlohmann/json.hpp>

#include "comm/internal/launcher/profile_summary.h"

namespace lockstep::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StepTimes, number, seconds, loading, fetching, waiting, blocked,
                                   transferring, bytes, weight, tokens)

}  // namespace lockstep::detail
