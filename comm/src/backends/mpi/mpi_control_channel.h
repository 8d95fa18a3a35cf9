#pragma once

#include <tuple>

#include "comm/src/backends/control_channel.h"
#include "comm/src/backends/mpi/mpi_comm.h"

namespace lockstep::detail {

/// Merges check headers with a non-blocking MPI reduction.
class MpiControlChannel final : public ControlChannel {
 public:
  explicit MpiControlChannel(SharedComm comm) : comm_(std::move(comm)) {}
  ~MpiControlChannel() override {
    // A collective cannot be cancelled, and MPI may yet write to its buffer.
    if (request_ != MPI_REQUEST_NULL) std::ignore = header_.release();
  }

  void post(const CheckHeader& header, std::span<const std::byte> /*payload*/) override {
    static const Handles handles;
    *header_ = header;
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, header_.get(), 1, handles.type, handles.merge,
                             comm_->get(), &request_),
              "MPI_Iallreduce");
  }

  std::optional<CheckHeader> poll() override {
    int done = 0;
    check_mpi(MPI_Test(&request_, &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0 ? std::optional(*header_) : std::nullopt;
  }

 private:
  struct Handles {
    Handles() {
      const auto merge_all = [](void* from, void* into, int* count, MPI_Datatype* /*type*/) {
        for (int i = 0; i < *count; ++i)
          static_cast<CheckHeader*>(into)[i].merge(static_cast<CheckHeader*>(from)[i]);
      };
      check_mpi(MPI_Type_contiguous(sizeof(CheckHeader), MPI_BYTE, &type), "MPI_Type_contiguous");
      check_mpi(MPI_Type_commit(&type), "MPI_Type_commit");
      check_mpi(MPI_Op_create(merge_all, /*commute=*/1, &merge), "MPI_Op_create");
    }
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Op merge = MPI_OP_NULL;
  };

  SharedComm comm_;
  std::unique_ptr<CheckHeader> header_ = std::make_unique<CheckHeader>();
  MPI_Request request_ = MPI_REQUEST_NULL;
};

}  // namespace lockstep::detail
