#include "comm/src/backends/mpi/connect.h"

#include "comm/src/backends/mpi/mpi_backend.h"
#include "comm/src/backends/mpi/mpi_control_channel.h"
#include "comm/src/backends/shm/shm_backend.h"

namespace lockstep::detail {
namespace {

/// Merges check headers within each node first, so that only one rank of each crosses the network.
class NodeAwareControlChannel final : public ControlChannel {
 public:
  /// `leaders` is null on all but the first rank of each node.
  NodeAwareControlChannel(SharedComm all, const SharedComm& leaders,
                          std::shared_ptr<ShmChannel> node)
      : all_(std::move(all)), node_(std::move(node)), is_leader_(leaders), between_(leaders) {}

  void post(const CheckHeader& header, std::span<const std::byte> /*payload*/) override {
    node_->post(header, {});
    stage_ = Stage::within_node;
  }

  std::optional<CheckHeader> poll() override {
    all_->make_progress();
    while (const auto merged = stage_ == Stage::between_nodes ? between_.poll() : node_->poll()) {
      if (stage_ == Stage::sharing) return merged;
      if (stage_ == Stage::within_node && is_leader_) {
        between_.post(*merged, {});
        stage_ = Stage::between_nodes;
      } else {
        // An empty header leaves the leader's as it is.
        node_->post(is_leader_ ? *merged : CheckHeader(), {});
        stage_ = Stage::sharing;
      }
    }
    return std::nullopt;
  }

 private:
  enum class Stage { within_node, between_nodes, sharing };

  SharedComm all_;
  std::shared_ptr<ShmChannel> node_;
  bool is_leader_;
  MpiControlChannel between_;
  Stage stage_ = Stage::sharing;
};

/// Reduces within each node first, so that an all_reduce crosses the network once a node.
class NodeAwareBackend final : public MpiBackend {
 public:
  NodeAwareBackend(SharedComm all, SharedComm leaders, const Bootstrap& node,
                   std::shared_ptr<ShmChannel> channel, Waiter& waiter)
      : MpiBackend(std::move(all), waiter),
        node_(node),
        within_(std::move(channel), node),
        between_(std::move(leaders), waiter) {}

  [[nodiscard]] std::string_view name() const override { return "shared window + MPI"; }

 private:
  void all_reduce_chunk(const at::Tensor& chunk, Reduce op) override {
    if (node_.size() > 1) within_.reduce(chunk, op, 0);
    if (node_.rank() == 0) between_.all_reduce(chunk, op);
    if (node_.size() > 1) within_.broadcast(chunk, 0);
  }

  Bootstrap node_;
  ShmBackend within_;
  MpiBackend between_;
};

HostBackends connect_by_mpi(const Bootstrap& ranks, const Bootstrap& node,
                            const std::shared_ptr<ShmChannel>& channel, Waiter& waiter) {
  const std::vector<int> places = ranks.all_gather(node.rank());
  const auto all = std::make_shared<MpiComm>(ranks);
  if (!channel)
    return {std::make_shared<MpiControlChannel>(all), std::make_unique<MpiBackend>(all, waiter)};
  const auto is_leader = [&](int rank) { return places[rank] == 0; };
  const SharedComm leaders =
      node.rank() == 0 ? std::make_shared<MpiComm>(ranks.subgroup("leaders", is_leader)) : nullptr;
  return {std::make_shared<NodeAwareControlChannel>(all, leaders, channel),
          std::make_unique<NodeAwareBackend>(all, leaders, node, channel, waiter)};
}

}  // namespace

HostNetwork::Connector mpi_connector() {
  return connect_by_mpi;
}

}  // namespace lockstep::detail
