#include "comm/src/route.h"

#include <ATen/ops/empty.h>

#include "comm/src/device/device_link.h"

namespace lockstep::detail {

void Route::propose(const Communicator& group, Signature& call, at::Device device) {
  const bool can_link = group.may_link(device) &&
                        (!call.op || !call.dtype || DeviceLink::can_reduce(*call.dtype, *call.op));
  if (!can_link) call.ballot.flags |= Ballot::off_link;
}

Route::Route(Communicator& group, const Ballot& outcome, at::Device device)
    : link_(outcome.has(Ballot::off_link) ? nullptr : group.device_link()),
      transport_(link_ != nullptr ? link_ : &group.host()),
      origin_(device),
      place_(link_ != nullptr || group.size() == 1 ? device : at::Device(at::kCPU)) {}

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

void write_back(const at::Tensor& tensor, const at::Tensor& stand_in) {
  // LibTorch keeps pinned memory from reuse until the copy from it is done.
  if (!stand_in.is_same(tensor)) tensor.copy_(stand_in, /*non_blocking=*/true);
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace lockstep::detail
