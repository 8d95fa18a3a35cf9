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

}  // namespace lockstep::detail
