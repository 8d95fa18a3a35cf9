#pragma once

#include <lockstep/world.h>

#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

/// A store that the program has given, and this process's place among its ranks.
struct GivenStore {
  Store store;
  int rank;
  int size;
};

/// Collective. Finds the other ranks, and sets up this one's threads, devices and back ends.
std::shared_ptr<GroupImpl> start_world(const std::optional<GivenStore>& given,
                                       const WorldOptions& options, CallSite site);

// The last two steps of `start_world`, each in a file of its own.

/// Collective. Gives each rank its device, and settles how device tensors will travel.
void set_up_devices(GroupImpl& world, CollectiveCall call, const WorldOptions& options);

/// Collective. Under `lockstep run --profile`, starts the timeline, which is saved at the exit.
void start_profile_if_asked(GroupImpl& world);

}  // namespace lockstep::detail
