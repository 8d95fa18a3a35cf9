#pragma once

#include "comm/src/transport/mpi_comm.h"

namespace lockstep::detail {

/// Collective among a machine's ranks. From now on, an exception that nothing catches ends the
/// process with status 1 and one message that names the rank. Where several ranks die of the same
/// message, only the first prints it. A handler that the program has set is left in place.
void report_uncaught_exceptions(const MpiComm& machine, int world_rank);

}  // namespace lockstep::detail
