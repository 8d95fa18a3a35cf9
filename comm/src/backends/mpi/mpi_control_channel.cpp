#include "comm/src/backends/mpi/mpi_control_channel.h"

#include <tuple>

namespace lockstep::detail {
namespace {

void merge_ballots(void* from, void* into, int* count, MPI_Datatype* /*type*/) {
  for (int i = 0; i < *count; ++i)
    static_cast<Ballot*>(into)[i].merge(static_cast<Ballot*>(from)[i]);
}

struct BallotHandles {
  BallotHandles() {
    check_mpi(MPI_Type_contiguous(sizeof(Ballot), MPI_BYTE, &type), "MPI_Type_contiguous");
    check_mpi(MPI_Type_commit(&type), "MPI_Type_commit");
    check_mpi(MPI_Op_create(merge_ballots, /*commute=*/1, &merge), "MPI_Op_create");
  }
  MPI_Datatype type = MPI_DATATYPE_NULL;
  MPI_Op merge = MPI_OP_NULL;
};

}  // namespace

MpiRendezvous::~MpiRendezvous() {
  // A collective cannot be cancelled, and MPI may yet write to its buffer.
  if (request_ != MPI_REQUEST_NULL) std::ignore = ballot_.release();
}

void MpiRendezvous::post(const Ballot& ballot, std::span<const std::byte> /*payload*/) {
  *ballot_ = ballot;
  if (comm_.size() == 1) return;
  static const BallotHandles handles;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, ballot_.get(), 1, handles.type, handles.merge, comm_.get(),
                           &request_),
            "MPI_Iallreduce");
}

std::optional<Ballot> MpiRendezvous::poll() {
  int done = 1;
  if (request_ != MPI_REQUEST_NULL) {
    check_mpi(MPI_Test(&request_, &done, MPI_STATUS_IGNORE), "MPI_Test");
  }
  return done != 0 ? std::optional(*ballot_) : std::nullopt;
}

}  // namespace lockstep::detail
