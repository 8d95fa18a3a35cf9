#include "comm/src/collectives/route.h"

#include "comm/src/backends/c10d/wire_format.h"

namespace lockstep::detail {

void Route::propose(GroupImpl& group, CollectiveCall& call, at::Device device) {
  // An earlier asynchronous call may be the first use of NCCL.
  group.worker().drain();
  if (!call.header.has(CheckHeader::via_host) && group.may_use_nccl(device) &&
      (!call.op || !call.dtype || WireFormat::exists(*call.dtype, *call.op))) {
    group.queue().prepare(call.header);
  } else {
    call.header.set(CheckHeader::via_host);
  }
}

Route::Route(GroupImpl& group, const CheckHeader& outcome, at::Device device)
    : Staging{device, device}, group_(group) {
  if (!outcome.has(CheckHeader::via_host)) {
    // The first use makes calls of its own.
    call_ = group.waiter().call();
    group.queue().catch_up(outcome);
    nccl_ = group.nccl();
  }
  if (nccl_ == nullptr && group.size() > 1) place = at::kCPU;
}

Route Route::point_to_point(GroupImpl& group, const CheckHeader& outcome, at::Device device,
                            std::optional<int> root) {
  Route route(group, outcome, device);
  if (route.nccl_ == nullptr || group.nccl_sends_correctly(root)) return route;
  return {group, {.flags = CheckHeader::via_host}, device};
}

}  // namespace lockstep::detail
