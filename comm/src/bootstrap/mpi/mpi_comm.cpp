#include "comm/src/bootstrap/mpi/mpi_comm.h"

#include <array>

#include <fmt/format.h>

#include <lockstep/error.h>

namespace lockstep::detail {

void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  throw CommunicationError(
      fmt::format("lockstep: rank {}: {} failed: {}", rank, call, text.data()));
}

MpiComm::MpiComm(MPI_Comm comm) : comm_(comm) {
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(comm_, &rank_);
  MPI_Comm_size(comm_, &size_);
}

MpiComm::~MpiComm() {
  if (comm_ == MPI_COMM_NULL) return;
  int finalized = 0;
  MPI_Finalized(&finalized);
  // Open MPI frees a communicator locally, so this does not wait for other ranks.
  if (finalized == 0) MPI_Comm_free(&comm_);
}

MpiComm MpiComm::world() {
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &copy), "MPI_Comm_dup");
  return MpiComm(copy);
}

MpiComm MpiComm::split(int color) const {
  if (size_ == 1) return {};
  MPI_Comm part = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split(comm_, color, rank_, &part), "MPI_Comm_split");
  return MpiComm(part);
}

MpiComm MpiComm::split_by_machine() const {
  if (size_ == 1) return {};
  MPI_Comm part = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &part),
            "MPI_Comm_split_type");
  return MpiComm(part);
}

bool MpiComm::all(bool condition) const {
  if (size_ > 1) {
    check_mpi(MPI_Allreduce(MPI_IN_PLACE, &condition, 1, MPI_CXX_BOOL, MPI_LAND, comm_),
              "MPI_Allreduce");
  }
  return condition;
}

}  // namespace lockstep::detail
