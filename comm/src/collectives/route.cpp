#include "comm/src/collectives/route.h"

#include "comm/internal/graph_capture.h"
#include "comm/src/backends/c10d/c10d_backend.h"

namespace lockstep::detail {

void Route::propose(GroupImpl& group, CollectiveCall& call, at::Device device) {
  // An earlier asynchronous call may be the first use of the link.
  group.worker().drain();
  if (group.size() > 1) call.set_error(problem_with_capture(device));
  if (!call.header.has(CheckHeader::via_host) && group.may_use_gpu_link(device) &&
      (!call.op || !call.dtype || C10dBackend::offers(*call.dtype, *call.op))) {
    group.queue().prepare(call.header);
  } else {
    call.header.set(CheckHeader::via_host);
  }
}

Route::Route(GroupImpl& group, const CheckHeader& outcome, at::Device device)
    : Places{device, group.size() > 1 ? at::kCPU : device}, group_(group) {
  if (outcome.has(CheckHeader::via_host)) return;
  // The first use makes calls of its own.
  call_ = group.waiter().call();
  if (outcome.deferred_started > 0) group.deferred().catch_up(outcome.deferred_started);
  take(group.link());
}

Route Route::point_to_point(GroupImpl& group, const CheckHeader& outcome, at::Device device,
                            std::optional<int> root) {
  Route route(group, outcome, device);
  if (route.link_ != nullptr) route.take(group.link_for_sends(root));
  return route;
}

bool Route::try_move(at::TensorList received, at::TensorList sent, std::int64_t longest,
                     std::optional<int> root) const {
  ChunkedBackend* const backend = chunked();
  if (backend == nullptr) return false;
  Parts places(group_.size());
  Parts parts(sent.size());
  std::ranges::transform(received, places.begin(), host_memory_of);
  std::ranges::transform(sent, parts.begin(), host_memory_of);
  if (root) parts = backend->only(*root, parts.front());
  run_on_host(longest * group_.size(), [&] { backend->move(places, parts, longest); });
  return true;
}

ChunkedBackend* Route::chunked() const {
  return link_ == nullptr ? dynamic_cast<ChunkedBackend*>(&group_.host()) : nullptr;
}

void Route::run_on_host(std::int64_t bytes, c10::function_ref<void()> transfer) const {
  const Waiter::Call& call = group_.waiter().call();
  const Span blocked(Span::blocked, call.operation, &call.site);
  const Span moving(Span::transfer_on_host, call.operation, &call.site, static_cast<double>(bytes));
  transfer();
}

void Route::take(const DeviceLink& link) {
  link_ = link.exists() ? &link : nullptr;
  place = link.exists() ? origin : at::kCPU;
}

}  // namespace lockstep::detail
