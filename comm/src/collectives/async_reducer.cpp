#include "comm/src/collectives/async_reducer.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "comm/src/backends/c10d/c10d_backend.h"
#include "comm/src/collectives/route.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {

Lane::Lane(Communicator& group, const Signature& call, at::Device device)
    : group_(group),
      call_{.operation = "the sum of gradients", .site = call.site, .op = Reduce::sum},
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
  // Other ranks may never match this work, which would then pair with their next calls.
  DeviceFailure& failure = group_.job().device_failure;
  failure.set(
      "an error ended a step while its gradients were on their way through NCCL, which "
      "cannot be used after that. Mend that error, and start the job again.");
  failure.note_thrown();
}

at::Tensor Lane::allocate(std::int64_t numel, at::ScalarType dtype) {
  at::Tensor memory =
      all_on_host_ ? host_group_->host().allocate_shared(numel, dtype) : at::Tensor();
  Signature call{.operation = "the allocation of gradient buckets", .site = call_.site};
  if (!memory.defined())
    call.attempt([&] { memory = at::zeros({numel}, at::device(device_).dtype(dtype)); });
  group_.agree(call);
  return memory;
}

void Lane::start(const std::function<Completion()>& sum) {
  try {
    if (link_ != nullptr)
      link_->enter({.operation = std::string(call_.operation), .site = call_.site});
    waits_.push_back(sum().wait);
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    group_.watch().fail(
        fmt::format("a bucket of gradients could not be sent: {}", cause_of(error)));
  }
}

void Lane::start_sum(const at::Tensor& slice) {
  if (slice.numel() == 0 || group_.size() == 1) return;
  start([&] {
    return link_ != nullptr ? link_->start_sum(slice)
                            : start_all_reduce(*host_group_, call_, slice);
  });
}

void Lane::start_sum_of_parts(const std::vector<at::Tensor>& slices) {
  if (!slices.empty()) start([&] { return link_->start_sum_of_parts(slices); });
}

void Lane::finish() {
  for (const auto& wait : std::exchange(waits_, {})) wait();
}

}  // namespace lockstep::detail
