#include "comm/src/backends/host_backends.h"

#include "comm/src/backends/mpi/mpi_backend.h"
#include "comm/src/backends/mpi/mpi_control_channel.h"
#include "comm/src/backends/mpi/node_aware_control_channel.h"
#include "comm/src/backends/shm/shm_backend.h"

namespace lockstep::detail {
namespace {

/// A group of one, whose tensors may be on any device.
class SingleBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "one rank"; }

  void broadcast(const at::Tensor& /*data*/, int /*root*/) override {}
  void all_reduce(const at::Tensor& /*data*/, Reduce /*op*/) override {}
  void reduce(const at::Tensor& /*data*/, Reduce /*op*/, int /*root*/) override {}
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce /*op*/) override {
    copy(part, parts);
  }
  void all_gather(const at::Tensor& parts, const at::Tensor& part) override { copy(parts, part); }
  void gather(const at::Tensor& parts, const at::Tensor& part, int /*root*/) override {
    copy(parts, part);
  }
  void scatter(const at::Tensor& part, const at::Tensor& parts, int /*root*/) override {
    copy(part, parts);
  }
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    copy(received, sent);
  }

 private:
  static void copy(const at::Tensor& to, const at::Tensor& from) { to.copy_(from.view_as(to)); }
};

/// Reduces within each machine first, so that an all_reduce crosses the network once a machine,
/// not once a rank.
class NodeAwareBackend final : public MpiBackend {
 public:
  NodeAwareBackend(const MpiComm& comm, MpiComm machine, std::shared_ptr<ShmChannel> channel,
                   Waiter& waiter)
      : MpiBackend(comm, waiter),
        machine_(std::move(machine)),
        leaders_(comm.split(machine_.rank() == 0 ? 0 : 1)),
        within_(std::move(channel), machine_),
        between_(leaders_, waiter) {}

  [[nodiscard]] std::string_view name() const override { return "shared window + MPI"; }

 private:
  void all_reduce_chunk(const at::Tensor& chunk, Reduce op) override {
    if (machine_.size() > 1) within_.reduce(chunk, op, 0);
    if (machine_.rank() == 0) between_.all_reduce(chunk, op);
    if (machine_.size() > 1) within_.broadcast(chunk, 0);
  }

  MpiComm machine_;
  MpiComm leaders_;
  ShmBackend within_;
  MpiBackend between_;
};

}  // namespace

HostBackends connect_hosts(const MpiComm& comm, int node_index, bool may_share_memory,
                           Waiter& waiter) {
  if (comm.size() == 1) {
    return {std::make_shared<MpiControlChannel>(comm), std::make_unique<SingleBackend>()};
  }
  MpiComm machine = comm.split(node_index);
  std::shared_ptr<ShmChannel> channel =
      may_share_memory ? ShmChannel::create(machine, waiter) : nullptr;
  if (!comm.all(channel != nullptr)) {
    return {std::make_shared<MpiControlChannel>(comm), std::make_unique<MpiBackend>(comm, waiter)};
  }
  if (machine.size() == comm.size()) {
    return {channel, std::make_unique<ShmBackend>(channel, comm)};
  }
  auto control = std::make_shared<NodeAwareControlChannel>(comm, channel, machine.rank() == 0);
  return {std::move(control),
          std::make_unique<NodeAwareBackend>(comm, std::move(machine), std::move(channel), waiter)};
}

}  // namespace lockstep::detail
