#pragma once

#include <algorithm>
#include <list>

#include "comm/src/bootstrap/mailbox.h"
#include "comm/src/bootstrap/mpi/mpi_calls.h"

namespace lockstep::detail {

class MpiMailbox final : public Mailbox {
 public:
  ~MpiMailbox() override {
    // MPI may yet touch these buffers.
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): nothing is left to do without memory.
    static auto* const abandoned = new std::list<Transfer>;
    abandoned->splice(abandoned->end(), outgoing_);
    abandoned->splice(abandoned->end(), incoming_);
  }

  void send(int rank, std::string bytes) override {
    Transfer& sent = outgoing_.emplace_back(Transfer{rank, std::move(bytes)});
    MPI_Isend(sent.bytes.data(), sent.count(), MPI_BYTE, rank, 0, comm_, &sent.request);
  }

  std::optional<Message> receive() override {
    outgoing_.remove_if([](Transfer& transfer) { return transfer.has_ended(); });
    int found = 0;
    MPI_Message handle = MPI_MESSAGE_NULL;
    MPI_Status status{};
    while (MPI_Improbe(MPI_ANY_SOURCE, 0, comm_, &found, &handle, &status) == MPI_SUCCESS &&
           found != 0) {
      int count = 0;
      MPI_Get_count(&status, MPI_BYTE, &count);
      Transfer& next = incoming_.emplace_back(Transfer{status.MPI_SOURCE, std::string(count, 0)});
      MPI_Imrecv(next.bytes.data(), count, MPI_BYTE, &handle, &next.request);
    }
    for (auto next = incoming_.begin(); next != incoming_.end(); ++next) {
      // A short message must not overtake a long one.
      if (std::ranges::find(incoming_, next->peer, &Transfer::peer) != next || !next->has_ended())
        continue;
      Message message{next->peer, std::move(next->bytes)};
      incoming_.erase(next);
      return message;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool is_sending(int rank) const override {
    return std::ranges::count(outgoing_, rank, &Transfer::peer) > 0;
  }

 private:
  struct Transfer {
    int peer;
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;

    [[nodiscard]] int count() const { return static_cast<int>(bytes.size()); }
    [[nodiscard]] bool has_ended() {
      int done = 0;
      return MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done != 0;
    }
  };

  MPI_Comm comm_ = duplicate_mpi_world();
  std::list<Transfer> outgoing_;
  std::list<Transfer> incoming_;
};

}  // namespace lockstep::detail
