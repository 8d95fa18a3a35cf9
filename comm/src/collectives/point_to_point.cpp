#include "comm/src/collectives/point_to_point.h"

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/src/collectives/collectives.h"

namespace lockstep::detail {

Transfer::Transfer(GroupImpl& group, Side side, int peer, CallSite site) : site_(std::move(site)) {
  if (peer < 0 || peer >= group.size() || peer == group.rank()) {
    throw_locally(
        CollectiveCall{side == send ? "send" : "recv", site_}.describe(),
        fmt::format(
            "expected another rank of the group, from 0 to {}, got {} on rank {}. Correct it.",
            group.size() - 1, peer, group.rank()));
  }
  operation_ =
      fmt::format("{} rank {}", side == send ? "send to" : "recv from", group.members()[peer]);
  pair_ = side == send ? &group.pair(group.rank(), peer) : &group.pair(peer, group.rank());
  if (group.waiter().closed()) pair_->close();
  sender_ = side == send ? pair_->rank() : 1 - pair_->rank();
}

void Transfer::connect() const {
  pair_->worker().drain();
  if (pair_->waiter().checks() > 0) return;
  // Once both are here, they can set up a faster way.
  CollectiveCall arrival{
      .operation = operation_, .site = labelled(site_, ""), .pairing = "arrival"};
  HostNetwork network = pair_->job().network;
  // Under MPI the bootstrap's messages are MPI's already.
  if (pair_->job().uses_mpi) network.between_nodes = nullptr;
  pair_->reconnect(arrival, network);
}

void Transfer::announce(const at::Tensor& numbers) const {
  connect();
  CollectiveCall call{.operation = operation_, .site = site_, .pairing = "announcement"};
  pair_->check(call);
  pair_->host().broadcast(numbers, sender_);
}

void Transfer::run(const at::Tensor& tensor, bool may_use_gpu_link, bool compares_counts) const {
  connect();
  CollectiveCall call{.operation = operation_,
                      .site = site_,
                      .root = sender_,
                      .is_users_data = true,
                      .pairing = "send",
                      .compares_counts = compares_counts};
  call.header.set(CheckHeader::via_host, !may_use_gpu_link);
  if (compares_counts) call.header.set_shape(tensor.sizes());
  broadcast(*pair_, std::move(call), tensor);
}

Work Transfer::start(const at::Tensor& tensor, WorkQueue::Task task) const {
  return pair_->queue().submit(pair_->worker(), tensor.defined() ? tensor.device() : at::kCPU,
                               /*may_use_gpu_link=*/false, {tensor}, std::move(task));
}

Work Transfer::start(const at::Tensor& tensor) const {
  return start(tensor, [*this, tensor] {
    run(tensor, /*may_use_gpu_link=*/false);
    return std::vector<at::Tensor>();
  });
}

}  // namespace lockstep::detail
