#include "tests/comm/mpi/reductions.h"

#include <mpi.h>

// MPI's profiling interface lets a program take the place of a call.
// NOLINTNEXTLINE(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
int MPI_Iallreduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op,
                   MPI_Comm comm, MPI_Request* request) {
  ++lockstep::testing::mpi_reductions;
  return PMPI_Iallreduce(in, out, count, type, op, comm, request);
}
