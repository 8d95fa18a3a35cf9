#include "comm/src/collectives/async_reducer.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "comm/src/collectives/route.h"
#include "comm/src/util/errors.h"

namespace lockstep::detail {

AsyncReducer::AsyncReducer(GroupImpl& group, const CollectiveCall& call, at::Device device)
    : group_(group),
      call_{.operation = "the sum of gradients", .site = call.site, .op = Reduce::sum},
      device_(device) {
  CollectiveCall opening = call;
  Route::propose(group, opening, device);
  opening.header.count = device.is_cpu() ? 0 : 1;
  const CheckHeader outcome = group.check(opening);
  all_on_host_ = outcome.count == 0;
  shares_cores_ = all_on_host_ && group.node()->size() == group.size();
  nccl_ = Route(group, outcome, device).nccl();
  if (nccl_ == nullptr) host_group_ = group.duplicate();
}

AsyncReducer::~AsyncReducer() {
  if (nccl_ == nullptr || started_.empty()) return;
  // Other ranks may never match this work, which would then pair with their next calls.
  DeviceFailure& failure = group_.job().diagnostics.device_failure;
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

void AsyncReducer::add(const std::function<Work()>& start_sum) {
  try {
    started_.push_back(start_sum());
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    group_.waiter().fail(
        Error::Kind::backend,
        fmt::format("a bucket of gradients could not be sent: {}", summary_of(error)));
  }
}

void AsyncReducer::start_sum(const at::Tensor& slice) {
  if (slice.numel() == 0 || group_.size() == 1) return;
  add([&] {
    if (nccl_ != nullptr)
      return group_.queue().launch(*nccl_, where(), [&] { nccl_->sum(slice); }, {slice});
    return start(*host_group_, slice.device(), {slice},
                 [&group = *host_group_, call = call_, slice] {
                   all_reduce(group, call, slice);
                   return std::vector<at::Tensor>();
                 });
  });
}

void AsyncReducer::start_sum_of_parts(const std::vector<at::Tensor>& slices) {
  if (slices.empty()) return;
  add([&] {
    return group_.queue().launch(*nccl_, where(), [&] { nccl_->sum_parts(slices); }, slices);
  });
}

void AsyncReducer::finish() {
  for (const Work& work : std::exchange(started_, {})) work.wait();
}

}  // namespace lockstep::detail
