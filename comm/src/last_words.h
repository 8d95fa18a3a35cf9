#pragma once

#include <exception>

#include "comm/src/transport/mpi_comm.h"

namespace lockstep::detail {

/// From now on, an exception that nothing catches ends the process with status 1 and its last
/// words. A handler that the program has set is left in place.
void report_uncaught_exceptions();

/// Collective among a machine's ranks. Lets them tell whether another has said the same last words.
void share_last_words(const MpiComm& machine, int world_rank);

/// Prints an error that this rank is about to end on, with the rank, unless another has printed it.
void say_last_words(const std::exception& error);

}  // namespace lockstep::detail
