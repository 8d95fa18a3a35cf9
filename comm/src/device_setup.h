#pragma once

#include <lockstep/world.h>

#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

/// Collective. Gives each rank its device, and settles how device tensors will travel.
void set_up_devices(GroupImpl& world, CollectiveCall call, const WorldOptions& options);

}  // namespace lockstep::detail
