#include "comm/src/backends/mpi/mpi_control_channel.h"

#include <tuple>

namespace lockstep::detail {
namespace {

void merge_headers(void* from, void* into, int* count, MPI_Datatype* /*type*/) {
  for (int i = 0; i < *count; ++i)
    static_cast<CheckHeader*>(into)[i].merge(static_cast<CheckHeader*>(from)[i]);
}

struct HeaderHandles {
  HeaderHandles() {
    check_mpi(MPI_Type_contiguous(sizeof(CheckHeader), MPI_BYTE, &type), "MPI_Type_contiguous");
    check_mpi(MPI_Type_commit(&type), "MPI_Type_commit");
    check_mpi(MPI_Op_create(merge_headers, /*commute=*/1, &merge), "MPI_Op_create");
  }
  MPI_Datatype type = MPI_DATATYPE_NULL;
  MPI_Op merge = MPI_OP_NULL;
};

}  // namespace

MpiControlChannel::~MpiControlChannel() {
  // A collective cannot be cancelled, and MPI may yet write to its buffer.
  if (request_ != MPI_REQUEST_NULL) std::ignore = header_.release();
}

void MpiControlChannel::post(const CheckHeader& header, std::span<const std::byte> /*payload*/) {
  *header_ = header;
  if (comm_.size() == 1) return;
  static const HeaderHandles handles;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, header_.get(), 1, handles.type, handles.merge, comm_.get(),
                           &request_),
            "MPI_Iallreduce");
}

std::optional<CheckHeader> MpiControlChannel::poll() {
  int done = 1;
  if (request_ != MPI_REQUEST_NULL) {
    check_mpi(MPI_Test(&request_, &done, MPI_STATUS_IGNORE), "MPI_Test");
  }
  return done != 0 ? std::optional(*header_) : std::nullopt;
}

}  // namespace lockstep::detail
