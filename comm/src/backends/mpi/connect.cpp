#include "comm/src/backends/host_backends.h"
#include "comm/src/backends/mpi/mpi_backend.h"
#include "comm/src/backends/shm/shm_backend.h"

namespace lockstep::detail {
namespace {

/// Merges check headers with a non-blocking MPI reduction.
class MpiControlChannel final : public ControlChannel {
 public:
  explicit MpiControlChannel(SharedComm comm) : comm_(std::move(comm)) {}
  ~MpiControlChannel() override {
    // A collective cannot be cancelled, and MPI may yet write to its buffer.
    if (request_ != MPI_REQUEST_NULL) std::ignore = header_.release();
  }

  void post(const CheckHeader& header, std::span<const std::byte> /*payload*/) override {
    static const Handles handles;
    *header_ = header;
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, header_.get(), 1, handles.type, handles.merge,
                             comm_->get(), &request_),
              "MPI_Iallreduce");
  }

  std::optional<CheckHeader> poll() override {
    int done = 0;
    check_mpi(MPI_Test(&request_, &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0 ? std::optional(*header_) : std::nullopt;
  }

 private:
  struct Handles {
    Handles() {
      const auto merge_all = [](void* from, void* into, int* count, MPI_Datatype* /*type*/) {
        for (int i = 0; i < *count; ++i)
          static_cast<CheckHeader*>(into)[i].merge(static_cast<CheckHeader*>(from)[i]);
      };
      check_mpi(MPI_Type_contiguous(sizeof(CheckHeader), MPI_BYTE, &type), "MPI_Type_contiguous");
      check_mpi(MPI_Type_commit(&type), "MPI_Type_commit");
      check_mpi(MPI_Op_create(merge_all, /*commute=*/1, &merge), "MPI_Op_create");
    }
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Op merge = MPI_OP_NULL;
  };

  SharedComm comm_;
  std::unique_ptr<CheckHeader> header_ = std::make_unique<CheckHeader>();
  MPI_Request request_ = MPI_REQUEST_NULL;
};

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
