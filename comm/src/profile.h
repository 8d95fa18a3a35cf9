#pragma once

#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

/// Collective. Under `lockstep run --profile`, starts the timeline, which is saved at the exit.
void start_profile_if_asked(GroupImpl& world);

}  // namespace lockstep::detail
