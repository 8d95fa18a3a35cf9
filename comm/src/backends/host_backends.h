#pragma once

#include <memory>

#include "comm/src/backends/backend.h"
#include "comm/src/backends/control_channel.h"
#include "comm/src/bootstrap/mpi/mpi_comm.h"
#include "comm/src/diagnostics/waiter.h"

namespace lockstep::detail {

/// How a group's ballots and host tensors travel.
struct HostBackends {
  std::shared_ptr<ControlChannel> control;
  std::unique_ptr<Backend> backend;
};

/// Collective. Picks the fastest link: a shared window on one machine, windows and MPI together
/// on several, and MPI alone where memory cannot be shared. `comm` must outlive the link.
HostBackends connect_hosts(const MpiComm& comm, int node_index, bool may_share_memory,
                           Waiter& waiter);

}  // namespace lockstep::detail
