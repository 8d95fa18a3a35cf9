#pragma once

#include "comm/src/backends/host_backends.h"

namespace lockstep::detail {

/// For a job that MPI has started. A build without MPI has stub.cpp in place of this folder's
/// sources.
HostNetwork::Connector mpi_connector();

}  // namespace lockstep::detail
