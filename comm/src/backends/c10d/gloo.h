#pragma once

#include "comm/src/backends/host_backends.h"
#include "comm/src/backends/platform.h"

namespace lockstep::detail {

/// Collective, and may block. Makes a Gloo back end. LibTorch comes without Gloo's headers, so only
/// Python sets it.
inline c10::intrusive_ptr<c10d::Backend> (*make_gloo)(const c10::intrusive_ptr<c10d::Store>& store,
                                                      int rank, int size) = nullptr;

/// The `HostNetwork::Connector` for several machines without MPI.
HostBackends connect_by_gloo(const Bootstrap& ranks, const Bootstrap& node,
                             const std::shared_ptr<ShmChannel>& channel, Waiter& waiter);

}  // namespace lockstep::detail
