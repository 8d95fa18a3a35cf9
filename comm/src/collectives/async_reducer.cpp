#include "comm/internal/async_reducer.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/collectives/route.h"

namespace lockstep::detail {

AsyncReducer::AsyncReducer(CheckedGroup& ranks, const CollectiveCall& call, at::Device device,
                           std::string_view operation)
    : group_(GroupImpl::behind(ranks)),
      call_{.operation = operation, .site = call.site, .op = Reduce::sum},
      device_(device) {
  GroupImpl& group = group_;
  CollectiveCall opening = call;
  Route::propose(group, opening, device);
  opening.header.count = device.is_cpu() ? 0 : 1;
  const CheckHeader outcome = group.check(opening);
  all_on_host_ = outcome.count == 0;
  shares_cores_ = all_on_host_ && group.node()->size() == group.size();
  link_ = Route(group, outcome, device).link();
  if (link_ == nullptr) host_group_ = group.duplicate();
}

AsyncReducer::~AsyncReducer() {
  if (link_ == nullptr || started_.empty()) return;
  // Other ranks may never match this work, which would then pair with their next calls.
  DeviceFailure& failure = group_.job().diagnostics.device_failure;
  failure.set(fmt::format(
      "an error interrupted {} on its way between the GPUs, whose link cannot be used after that. "
      "Mend that error, and start the job again.",
      call_.operation));
  failure.note_thrown();
}

at::Tensor AsyncReducer::allocate(std::int64_t numel, at::ScalarType dtype) {
  at::Tensor memory = all_on_host_
                          ? GroupImpl::behind(*host_group_).host().allocate_shared(numel, dtype)
                          : at::Tensor();
  const std::string operation = fmt::format("the allocation for {}", call_.operation);
  CollectiveCall call{.operation = operation, .site = call_.site};
  if (!memory.defined())
    call.attempt([&] { memory = at::zeros({numel}, at::device(device_).dtype(dtype)); });
  group_.check(call);
  return memory;
}

void AsyncReducer::add(const std::function<Work()>& start_sum) {
  const ProfilerRange range(call_.operation);
  try {
    started_.push_back(start_sum());
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    group_.waiter().fail(Error::Kind::backend, fmt::format("{} could not be started: {}",
                                                           call_.operation, summary_of(error)));
  }
}

Work AsyncReducer::launch(const std::vector<at::Tensor>& slices,
                          const std::function<void(DeviceBackend&)>& sum) {
  std::int64_t bytes = 0;
  for (const at::Tensor& slice : slices) bytes += static_cast<std::int64_t>(slice.nbytes());
  DeviceBackend& backend = link_->for_size(bytes);
  return group_.queue().launch(
      backend, {std::string(call_.operation), call_.site}, bytes, [&] { sum(backend); }, slices);
}

void AsyncReducer::start_sum(const at::Tensor& slice) {
  if (slice.numel() == 0 || group_.size() == 1) return;
  add([&] {
    if (link_ != nullptr)
      return launch({slice}, [&](DeviceBackend& backend) { backend.sum(slice); });
    return start(GroupImpl::behind(*host_group_), slice.device(), {slice},
                 [&group = *host_group_, call = call_, slice] {
                   all_reduce(group, call, slice);
                   return std::vector<at::Tensor>();
                 });
  });
}

void AsyncReducer::start_sum_of_parts(const std::vector<at::Tensor>& slices) {
  if (slices.empty()) return;
  add([&] { return launch(slices, [&](DeviceBackend& backend) { backend.sum_parts(slices); }); });
}

void AsyncReducer::finish() {
  for (const Work& work : std::exchange(started_, {})) work.wait();
}

}  // namespace lockstep::detail
