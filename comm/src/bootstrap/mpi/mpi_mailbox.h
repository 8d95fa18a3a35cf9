#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "comm/src/bootstrap/mpi/mpi_comm.h"

namespace lockstep::detail {

/// Small messages between any two ranks. Nothing here blocks or throws, since the rank at the other
/// end may be frozen or gone.
class Mailbox {
 public:
  struct Message {
    int sender;
    int subject;
    std::vector<std::uint8_t> bytes;
  };

  /// Collective.
  explicit Mailbox(const MpiComm& ranks);
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  void send(int rank, int subject, std::vector<std::uint8_t> bytes);

  /// The next letter that has arrived in full.
  std::optional<Message> receive();

 private:
  struct Transfer {
    Message message;
    MPI_Request request = MPI_REQUEST_NULL;

    [[nodiscard]] bool has_ended();
  };

  MPI_Comm comm_ = MPI_COMM_NULL;
  std::list<Transfer> outgoing_;
  std::list<Transfer> incoming_;
};

}  // namespace lockstep::detail
