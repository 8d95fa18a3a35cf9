#pragma once

#include <memory>

#include "comm/src/bootstrap/bootstrap.h"
#include "comm/src/bootstrap/mpi/mpi_calls.h"

namespace lockstep::detail {

/// Owns an MPI communicator.
class MpiComm {
 public:
  /// Collective among `ranks`. It has no deadline, so they must all be known to be present.
  explicit MpiComm(const Bootstrap& ranks) : rank_(ranks.rank()), size_(ranks.size()) {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    MPI_Comm_group(mpi_parent(), &all);
    MPI_Group_incl(all, size_, ranks.members().data(), &some);
    check_mpi(MPI_Comm_create_group(mpi_parent(), some, 0, &comm_), "MPI_Comm_create_group");
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Group_free(&some);
    MPI_Group_free(&all);
  }
  MpiComm(const MpiComm&) = delete;
  MpiComm& operator=(const MpiComm&) = delete;
  ~MpiComm() {
    int finalized = 0;
    MPI_Finalized(&finalized);
    // Open MPI frees a communicator locally, so this does not wait for other ranks.
    if (finalized == 0) MPI_Comm_free(&comm_);
  }

  [[nodiscard]] MPI_Comm get() const { return comm_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Lets MPI push out what this rank has sent, which it does only within a call. Does not block.
  void make_progress() const {
    int has_message = 0;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &has_message, MPI_STATUS_IGNORE),
              "MPI_Iprobe");
  }

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_;
  int size_;
};

using SharedComm = std::shared_ptr<const MpiComm>;

}  // namespace lockstep::detail
