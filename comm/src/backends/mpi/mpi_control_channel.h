#pragma once

#include <memory>

#include "comm/src/backends/control_channel.h"
#include "comm/src/bootstrap/mpi/mpi_comm.h"

namespace lockstep::detail {

/// Merges ballots with a non-blocking MPI reduction, for groups that span machines.
class MpiRendezvous final : public Rendezvous {
 public:
  /// `comm` must outlive the rendezvous.
  explicit MpiRendezvous(const MpiComm& comm) : comm_(comm) {}
  ~MpiRendezvous() override;

  void post(const Ballot& ballot, std::span<const std::byte> payload) override;
  std::optional<Ballot> poll() override;

 private:
  const MpiComm& comm_;
  std::unique_ptr<Ballot> ballot_ = std::make_unique<Ballot>();
  MPI_Request request_ = MPI_REQUEST_NULL;
};

}  // namespace lockstep::detail
