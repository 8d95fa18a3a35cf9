#include "comm/src/lane.h"

#include <ATen/ops/zeros.h>

#include "comm/src/device/device_link.h"
#include "comm/src/route.h"

namespace lockstep::detail {

Lane::Lane(Communicator& group, const Signature& call, at::Device device)
    : call_{.operation = "the sum of gradients", .site = call.site, .op = Reduce::sum},
      device_(device) {
  Signature opening = call;
  Route::propose(group, opening, device);
  opening.ballot.total = device.is_cpu() ? 0 : 1;
  const Ballot outcome = group.agree(opening);
  all_on_host_ = outcome.total == 0;
  shares_cores_ = all_on_host_ && group.node()->size() == group.size();
  link_ = Route(group, outcome, device).link();
  if (link_ == nullptr) host_group_ = group.duplicate();
}

Lane::~Lane() {
  if (link_ == nullptr || waits_.empty()) return;
  link_->abandon(
      "an error ended a step while its gradients were on their way through NCCL, which "
      "cannot be used after that. Mend that error, and start the job again.");
}

at::Tensor Lane::allocate(std::int64_t numel, at::ScalarType dtype) {
  at::Tensor shared =
      all_on_host_ ? host_group_->host().allocate_shared(numel, dtype) : at::Tensor();
  return shared.defined() ? shared : at::zeros({numel}, at::device(device_).dtype(dtype));
}

void Lane::start_sum(const at::Tensor& slice, at::ScalarType wire_dtype, bool own_part_only) {
  if (slice.numel() == 0 || (host_group_ && host_group_->size() == 1)) return;
  const at::Tensor wire = slice.to(wire_dtype);
  Completion sum = link_ == nullptr ? start_all_reduce(*host_group_, call_, wire)
                   : own_part_only  ? link_->start_sum_of_parts(wire)
                                    : link_->start_sum(wire);
  waits_.emplace_back([wait = std::move(sum.wait), slice, wire] {
    wait();
    if (!wire.is_same(slice)) slice.copy_(wire);
  });
}

void Lane::finish() {
  for (const auto& wait : std::exchange(waits_, {})) wait();
}

}  // namespace lockstep::detail
