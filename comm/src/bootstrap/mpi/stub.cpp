#include "comm/internal/errors.h"
#include "comm/src/bootstrap/mpi/session.h"

namespace lockstep::detail {

std::string mpi_version() {
  return "none";
}

int mpi_world_size() {
  return 0;
}

Bootstrap join_by_mpi() {
  throw_locally("World",
                "expected a launcher that needs no MPI, since this build of Lockstep has none, got "
                "`mpirun` or PMIx. Start it with `lockstep run`, torchrun or `srun --mpi=none`.");
}

void leave_mpi(bool /*together*/) {}

}  // namespace lockstep::detail
