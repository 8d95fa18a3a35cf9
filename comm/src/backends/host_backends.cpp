#include "comm/src/backends/host_backends.h"

#include "comm/src/backends/shm/shm_backend.h"

namespace lockstep::detail {
namespace {

class SingleControlChannel final : public ControlChannel {
 public:
  void post(const CheckHeader& header, std::span<const std::byte> /*payload*/) override {
    header_ = header;
  }
  std::optional<CheckHeader> poll() override { return header_; }

 private:
  CheckHeader header_;
};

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

}  // namespace

Bootstrap HostNetwork::node_part(const Bootstrap& ranks, std::string_view name) const {
  return ranks.subgroup(name, [&](int rank) {
    return node_of[ranks.members()[rank]] == node_of[ranks.world_rank()];
  });
}

HostBackends HostNetwork::connect(const Bootstrap& ranks, Waiter& waiter) const {
  if (ranks.size() == 1)
    return {std::make_shared<SingleControlChannel>(), std::make_unique<SingleBackend>()};
  if (node_of.empty()) return connect_by_messages(ranks, waiter);
  const Bootstrap node = node_part(ranks, "shared memory");
  auto channel = may_share_memory ? ShmChannel::create(node, waiter) : nullptr;
  if (channel && node.size() == ranks.size())
    return {channel, std::make_unique<ShmBackend>(channel, node)};
  if (!between_nodes) return connect_by_messages(ranks, waiter);
  if (std::ranges::count(ranks.all_gather<int>(channel ? 1 : 0), 0) > 0) channel = nullptr;
  return between_nodes(ranks, node, std::move(channel), waiter);
}

}  // namespace lockstep::detail
