#include "comm/src/collectives/async_reducer.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "comm/src/backends/c10d/c10d_backend.h"
#include "comm/src/collectives/route.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {

AsyncReducer::AsyncReducer(GroupImpl& group, const CollectiveCall& call, at::Device device)
    : group_(group),
      call_{.operation = "the sum of gradients", .site = call.site, .op = Reduce::sum},
      device_(device) {
  CollectiveCall opening = call;
  Route::propose(group, opening, device);
  opening.header.total = device.is_cpu() ? 0 : 1;
  const CheckHeader outcome = group.check(opening);
  all_on_host_ = outcome.total == 0;
  shares_cores_ = all_on_host_ && group.node()->size() == group.size();
  link_ = Route(group, outcome, device).link();
  if (link_ == nullptr) host_group_ = group.duplicate();
}

AsyncReducer::~AsyncReducer() {
  if (link_ == nullptr || waits_.empty()) return;
  // Other ranks may never match this work, which would then pair with their next calls.
  DeviceFailure& failure = group_.job().device_failure;
  failure.set(
      "an error ended a step while its gradients were on their way through NCCL, which "
      "cannot be used after that. Mend that error, and start the job again.");
  failure.note_thrown();
}

at::Tensor AsyncReducer::allocate(std::int64_t numel, at::ScalarType dtype) {
  at::Tensor memory =
      all_on_host_ ? host_group_->host().allocate_shared(numel, dtype) : at::Tensor();
  CollectiveCall call{.operation = "the allocation of gradient buckets", .site = call_.site};
  if (!memory.defined())
    call.attempt([&] { memory = at::zeros({numel}, at::device(device_).dtype(dtype)); });
  group_.check(call);
  return memory;
}

void AsyncReducer::start(const std::function<Work()>& sum) {
  try {
    if (link_ != nullptr)
      link_->enter({.operation = std::string(call_.operation), .site = call_.site});
    waits_.push_back(sum().wait);
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    group_.waiter().fail(
        fmt::format("a bucket of gradients could not be sent: {}", cause_of(error)));
  }
}

void AsyncReducer::start_sum(const at::Tensor& slice) {
  if (slice.numel() == 0 || group_.size() == 1) return;
  start([&] {
    return link_ != nullptr ? link_->start_sum(slice)
                            : start_all_reduce(*host_group_, call_, slice);
  });
}

void AsyncReducer::start_sum_of_parts(const std::vector<at::Tensor>& slices) {
  if (!slices.empty()) start([&] { return link_->start_sum_of_parts(slices); });
}

void AsyncReducer::finish() {
  for (const auto& wait : std::exchange(waits_, {})) wait();
}

}  // namespace lockstep::detail
