#pragma once

#include <array>

#include <mpi.h>

#include "comm/internal/errors.h"

namespace lockstep::detail {

/// Throws `CommunicationError` unless an MPI call succeeded.
inline void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw_error<CommunicationError>({Error::Kind::backend, {process_rank}, call, text.data()});
}

/// Collective. A communicator of all ranks, whose errors are returned. It is never freed: a message
/// that is still under way could turn up in the next one.
inline MPI_Comm duplicate_mpi_world() {
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &copy), "MPI_Comm_dup");
  MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN);
  return copy;
}

/// What the back ends' communicators are made from. Collective on first use.
inline MPI_Comm mpi_parent() {
  static MPI_Comm parent = duplicate_mpi_world();
  return parent;
}

}  // namespace lockstep::detail
