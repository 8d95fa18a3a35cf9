#include "comm/src/bootstrap/mpi/mpi_mailbox.h"

#include <algorithm>
#include <memory>

namespace lockstep::detail {

bool Mailbox::Transfer::has_ended() {
  int done = 0;
  return MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done != 0;
}

Mailbox::Mailbox(const MpiComm& ranks) {
  // Never freed: a letter that is still under way could turn up in the next communicator.
  if (ranks.size() > 1) check_mpi(MPI_Comm_dup(ranks.get(), &comm_), "MPI_Comm_dup");
}

Mailbox::~Mailbox() {
  // MPI may yet touch these buffers.
  static auto* const abandoned = std::make_unique<std::list<Transfer>>().release();
  abandoned->splice(abandoned->end(), outgoing_);
  abandoned->splice(abandoned->end(), incoming_);
}

void Mailbox::send(int rank, int subject, std::vector<std::uint8_t> bytes) {
  Transfer& transfer = outgoing_.emplace_back(Transfer{{rank, subject, std::move(bytes)}});
  MPI_Isend(transfer.message.bytes.data(), static_cast<int>(transfer.message.bytes.size()),
            MPI_BYTE, rank, subject, comm_, &transfer.request);
}

std::optional<Mailbox::Message> Mailbox::receive() {
  if (comm_ == MPI_COMM_NULL) return std::nullopt;
  outgoing_.remove_if([](Transfer& transfer) { return transfer.has_ended(); });

  int found = 0;
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status{};
  while (MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &found, &handle, &status) == MPI_SUCCESS &&
         found != 0) {
    int count = 0;
    MPI_Get_count(&status, MPI_BYTE, &count);
    Transfer& transfer = incoming_.emplace_back(
        Transfer{{status.MPI_SOURCE, status.MPI_TAG, std::vector<std::uint8_t>(count)}});
    MPI_Imrecv(transfer.message.bytes.data(), count, MPI_BYTE, &handle, &transfer.request);
  }

  const auto whole = std::ranges::find_if(incoming_, &Transfer::has_ended);
  if (whole == incoming_.end()) return std::nullopt;
  Message message = std::move(whole->message);
  incoming_.erase(whole);
  return message;
}

}  // namespace lockstep::detail
