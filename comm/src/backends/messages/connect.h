#pragma once

#include "comm/src/backends/host_backends.h"

namespace lockstep::detail {

/// Checks and collectives made of the bootstrap's messages, each to every other rank. That is slow,
/// but needs no setting up, so it does not communicate here.
HostBackends connect_by_messages(const Bootstrap& ranks, Waiter& waiter);

}  // namespace lockstep::detail
