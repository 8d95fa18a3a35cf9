#pragma once

#include <atomic>

namespace lockstep::testing {

/// How often this process has called `MPI_Iallreduce`.
inline std::atomic<int> mpi_reductions = 0;

}  // namespace lockstep::testing
