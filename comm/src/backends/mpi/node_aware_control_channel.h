#pragma once

#include <memory>

#include "comm/src/backends/mpi/mpi_control_channel.h"
#include "comm/src/backends/shm/shm_channel.h"

namespace lockstep::detail {

/// Merges ballots within each machine first, so that only one rank of each crosses the network.
class NodeAwareControlChannel final : public ControlChannel {
 public:
  /// Collective. `channel` is that of this machine's part of `comm`.
  NodeAwareControlChannel(const MpiComm& comm, std::shared_ptr<ShmChannel> channel, bool is_leader)
      : channel_(std::move(channel)),
        is_leader_(is_leader),
        peers_(comm.split(is_leader ? 0 : 1)),
        between_(peers_) {}

  void post(const CheckHeader& header, std::span<const std::byte> /*payload*/) override {
    channel_->post(header, {});
    stage_ = Stage::within_machine;
  }

  std::optional<CheckHeader> poll() override {
    peers_.make_progress();
    while (const auto merged =
               stage_ == Stage::between_machines ? between_.poll() : channel_->poll()) {
      if (stage_ == Stage::sharing) return merged;
      if (stage_ == Stage::within_machine && is_leader_) {
        between_.post(*merged, {});
        stage_ = Stage::between_machines;
      } else {
        // An empty ballot leaves the leader's as it is.
        channel_->post(is_leader_ ? *merged : CheckHeader(), {});
        stage_ = Stage::sharing;
      }
    }
    return std::nullopt;
  }

 private:
  enum class Stage { within_machine, between_machines, sharing };

  std::shared_ptr<ShmChannel> channel_;
  bool is_leader_;
  /// For a leader, the other leaders.
  MpiComm peers_;
  MpiControlChannel between_;
  Stage stage_ = Stage::sharing;
};

}  // namespace lockstep::detail
