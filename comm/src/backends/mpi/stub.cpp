#include "comm/src/backends/mpi/connect.h"

namespace lockstep::detail {

HostNetwork::Connector mpi_connector() {
  return nullptr;
}

}  // namespace lockstep::detail
