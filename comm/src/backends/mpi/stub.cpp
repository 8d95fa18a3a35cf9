#include "comm/src/backends/host_backends.h"

namespace lockstep::detail {

HostNetwork::Connector mpi_connector() {
  return nullptr;
}

}  // namespace lockstep::detail
