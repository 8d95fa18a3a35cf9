#pragma once

#include "launch/src/hosts.h"
#include "launch/src/processes.h"

namespace lockstep::launch {

/// Whether this build has MPI, and its `mpirun` can be found.
bool has_mpi();

/// The `mpirun` command that starts `program` on each rank. `variables` name what travels to other
/// hosts, beside the settings of NCCL, LibTorch and Lockstep. Throws, in one line, if `mpirun`
/// cannot be found.
Arguments mpirun_command(const Placement& placement, const Arguments& program,
                         const Arguments& variables = {});

}  // namespace lockstep::launch
