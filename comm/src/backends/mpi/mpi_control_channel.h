#pragma once

#include <memory>

#include "comm/src/backends/control_channel.h"
#include "comm/src/bootstrap/mpi/mpi_comm.h"

namespace lockstep::detail {

/// Merges ballots with a non-blocking MPI reduction, for groups that span machines.
class MpiControlChannel final : public ControlChannel {
 public:
  /// `comm` must outlive the rendezvous.
  explicit MpiControlChannel(const MpiComm& comm) : comm_(comm) {}
  ~MpiControlChannel() override;

  void post(const CheckHeader& header, std::span<const std::byte> payload) override;
  std::optional<CheckHeader> poll() override;

 private:
  const MpiComm& comm_;
  std::unique_ptr<CheckHeader> header_ = std::make_unique<CheckHeader>();
  MPI_Request request_ = MPI_REQUEST_NULL;
};

}  // namespace lockstep::detail
