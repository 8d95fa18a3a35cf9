#pragma once

#include <string>

#include "comm/src/bootstrap/bootstrap.h"

// A build without MPI has stub.cpp in place of this folder's other sources.

namespace lockstep::detail {

/// "Open MPI v5.0.10", or "none". Does not start it.
std::string mpi_version();

/// The number of ranks in the program's MPI; 0 if it has not been started.
int mpi_world_size();

/// Collective. Starts MPI unless the program has, and returns all the ranks.
Bootstrap join_by_mpi();

/// Says whether the ranks have left a `World` together. Only if they left the last one so is MPI
/// finalised at exit: otherwise that would wait for ranks that never come, and exiting without it
/// makes the launcher end the job.
void leave_mpi(bool together);

}  // namespace lockstep::detail
