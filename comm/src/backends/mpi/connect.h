#pragma once

#include "comm/src/backends/host_backends.h"

namespace lockstep::detail {

/// A `HostNetwork::Connector`, for a job that MPI has started.
HostBackends connect_by_mpi(const Bootstrap& ranks, const Bootstrap& node,
                            std::shared_ptr<ShmChannel> channel, Waiter& waiter);

}  // namespace lockstep::detail
