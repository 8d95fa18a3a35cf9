#pragma once

#include "comm/src/bootstrap/bootstrap.h"

namespace lockstep::detail {

/// "Open MPI v5.0.10". Does not start it.
std::string mpi_version();

/// Starts MPI where a launcher started this process and the program has not, and returns all the
/// ranks. A lone process gets a group of one, and never loads MPI's machinery.
Bootstrap join_job();

/// Says whether the ranks ended together. Only then is MPI finalised at exit: otherwise that would
/// wait for ranks that never come, and exiting without it makes the launcher end the job.
void leave_job(bool together);

}  // namespace lockstep::detail
