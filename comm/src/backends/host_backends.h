#pragma once

#include <memory>

#include "comm/src/backends/backend.h"
#include "comm/src/backends/shm/shm_channel.h"

namespace lockstep::detail {

/// How a group's check headers and host tensors travel.
struct HostBackends {
  std::shared_ptr<ControlChannel> control;
  std::unique_ptr<Backend> backend;
};

/// How a job's ranks lie on nodes, and what carries host tensors between those.
struct HostNetwork {
  /// Collective. `node` is this node's part of `ranks`, and `channel` that of `node`, or null where
  /// memory cannot be shared.
  using Connector =
      std::function<HostBackends(const Bootstrap& ranks, const Bootstrap& node,
                                 std::shared_ptr<ShmChannel> channel, Waiter& waiter)>;

  /// The node index of each world rank. Without any, `connect` takes messages and does not
  /// communicate.
  std::vector<int> node_of;
  bool may_share_memory = true;
  /// Without one, messages do.
  Connector between_nodes;

  /// Those of `ranks` on this node.
  [[nodiscard]] Bootstrap node_part(const Bootstrap& ranks, std::string_view name) const;

  /// Collective. Picks the fastest way: shared memory within a node, and else the network.
  [[nodiscard]] HostBackends connect(const Bootstrap& ranks, Waiter& waiter) const;
};

/// Checks and collectives made of the bootstrap's messages, each to every other rank. That is slow,
/// but needs no setting up, so it does not communicate here.
HostBackends connect_by_messages(const Bootstrap& ranks, Waiter& waiter);

/// For a job that MPI has started. A build without MPI has mpi/stub.cpp in place of the other
/// sources of that folder.
HostNetwork::Connector mpi_connector();

}  // namespace lockstep::detail
