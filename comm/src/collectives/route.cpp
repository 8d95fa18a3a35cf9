#include "comm/src/collectives/route.h"

#include <ATen/ops/empty.h>

#include "comm/src/backends/c10d/c10d_backend.h"

namespace lockstep::detail {
namespace {

/// Collective. The group's link, with the agreed call as the next on it on every rank.
C10dBackend* prepare_link(GroupImpl& group, const CheckHeader& outcome) {
  const Waiter::Call call = group.waiter().call();
  if (outcome.has(CheckHeader::overlapping)) {
    const BackwardOrder& order = group.job().backward_order;
    CollectiveCall count{.operation = call.operation, .site = call.site};
    count.header.least = -order.count_sent();
    order.catch_up(-group.check(count).least);
  }
  C10dBackend* const link = group.device_link();
  if (link != nullptr) link->enter(call);
  return link;
}

}  // namespace

void Route::propose(const GroupImpl& group, CollectiveCall& call, at::Device device) {
  const bool can_link = group.may_link(device) &&
                        (!call.op || !call.dtype || C10dBackend::can_reduce(*call.dtype, *call.op));
  if (!can_link) {
    call.header.flags |= CheckHeader::off_link;
  } else if (group.job().backward_order.count_sent() > 0) {
    call.header.flags |= CheckHeader::overlapping;
  }
}

Route::Route(GroupImpl& group, const CheckHeader& outcome, at::Device device)
    : link_(outcome.has(CheckHeader::off_link) ? nullptr : prepare_link(group, outcome)),
      backend_(link_ != nullptr ? link_ : &group.host()),
      origin_(device),
      place_(link_ != nullptr || group.size() == 1 ? device : at::Device(at::kCPU)) {}

Route Route::point_to_point(GroupImpl& group, const CheckHeader& outcome, at::Device device,
                            std::optional<int> root) {
  const Route route(group, outcome, device);
  const bool is_sound = route.link_ == nullptr || group.link_sends_correctly(root);
  return is_sound ? route : by_host(group, device);
}

at::Tensor Route::input(const at::Tensor& tensor, bool may_defer) const {
  at::Tensor stand_in = output(tensor);
  // Resolved first: a deferred copy from CUDA would conjugate the host's memory before it is
  // filled.
  if (!stand_in.is_same(tensor)) stand_in.copy_(tensor.resolve_conj().resolve_neg(), may_defer);
  return stand_in;
}

at::Tensor Route::output(const at::Tensor& tensor) const {
  if (tensor.device() == place_ && is_plain(tensor)) return tensor;
  return output(tensor.sizes(), tensor.scalar_type());
}

at::Tensor Route::output(at::IntArrayRef shape, at::ScalarType dtype) const {
  return at::empty(shape, at::device(place_).dtype(dtype).pinned_memory(place_ != origin_));
}

at::Tensor Route::deliver(const at::Tensor& result) const {
  return result.defined() ? result.to(origin_, result.scalar_type(), /*non_blocking=*/true)
                          : result;
}

at::Tensor send_to(at::Device device, const at::Tensor& tensor) {
  if (!tensor.is_cpu() || device.is_cpu()) return tensor.to(device);
  // A copy from pageable memory may wait, and one from the caller's pinned memory could read what
  // the caller writes next. LibTorch keeps ours from reuse until the copy is done.
  const at::Tensor pinned =
      at::empty(tensor.sizes(), at::dtype(tensor.scalar_type()).pinned_memory(true));
  return pinned.copy_(tensor).to(device, /*non_blocking=*/true);
}

void write_back(const at::Tensor& tensor, const at::Tensor& stand_in) {
  // LibTorch keeps pinned memory from reuse until the copy from it is done.
  if (!stand_in.is_same(tensor)) tensor.copy_(stand_in, /*non_blocking=*/true);
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace lockstep::detail
