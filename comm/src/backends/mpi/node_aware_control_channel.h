#pragma once

#include <memory>

#include "comm/src/backends/mpi/mpi_control_channel.h"
#include "comm/src/backends/shm/shm_channel.h"

namespace lockstep::detail {

/// Merges ballots within each machine first, so that only one rank of each crosses the network.
class NodeAwareRendezvous final : public Rendezvous {
 public:
  /// Collective. `window` is that of this machine's part of `comm`.
  NodeAwareRendezvous(const MpiComm& comm, std::shared_ptr<Window> window, bool is_leader)
      : window_(std::move(window)),
        is_leader_(is_leader),
        peers_(comm.split(is_leader ? 0 : 1)),
        between_(peers_) {}

  void post(const Ballot& ballot, std::span<const std::byte> /*payload*/) override {
    window_->post(ballot, {});
    stage_ = Stage::within_machine;
  }

  std::optional<Ballot> poll() override {
    peers_.make_progress();
    while (const auto merged =
               stage_ == Stage::between_machines ? between_.poll() : window_->poll()) {
      if (stage_ == Stage::sharing) return merged;
      if (stage_ == Stage::within_machine && is_leader_) {
        between_.post(*merged, {});
        stage_ = Stage::between_machines;
      } else {
        // An empty ballot leaves the leader's as it is.
        window_->post(is_leader_ ? *merged : Ballot(), {});
        stage_ = Stage::sharing;
      }
    }
    return std::nullopt;
  }

 private:
  enum class Stage { within_machine, between_machines, sharing };

  std::shared_ptr<Window> window_;
  bool is_leader_;
  /// For a leader, the other leaders.
  MpiComm peers_;
  MpiRendezvous between_;
  Stage stage_ = Stage::sharing;
};

}  // namespace lockstep::detail
