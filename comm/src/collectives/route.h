#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

/// The way that one agreed call takes: a transport, and the device that it wants tensors on. Where
/// that is the host and the caller's tensors are not, they are staged through pinned memory.
class Route {
 public:
  /// Notes in `call` whether this rank's tensor, on `device`, could take the device link.
  static void propose(const GroupImpl& group, CollectiveCall& call, at::Device device);

  /// Collective. `outcome` is the merged ballot of the proposals.
  Route(GroupImpl& group, const CheckHeader& outcome, at::Device device);

  /// The route through the host, for a call that has yet to be agreed.
  static Route by_host(GroupImpl& group, at::Device device) {
    return {group, {.flags = CheckHeader::off_link}, device};
  }

  /// Collective. The route for a call that NCCL makes of sends: between `root` and each rank, or
  /// without one between all pairs.
  static Route point_to_point(GroupImpl& group, const CheckHeader& outcome, at::Device device,
                              std::optional<int> root);

  Backend* operator->() const { return backend_; }
  /// Null on a route through the host.
  [[nodiscard]] C10dBackend* link() const { return link_; }

  /// `tensor` itself if the transport can take it, and else a copy. If `may_defer`, a staged copy
  /// is complete only once the device's current stream has got that far.
  [[nodiscard]] at::Tensor input(const at::Tensor& tensor, bool may_defer = false) const;
  /// As `input`, for a tensor whose values are about to be overwritten.
  [[nodiscard]] at::Tensor output(const at::Tensor& tensor) const;
  /// New memory for the transport to fill.
  [[nodiscard]] at::Tensor output(at::IntArrayRef shape, at::ScalarType dtype) const;

  /// A filled `output`, on the caller's device.
  [[nodiscard]] at::Tensor deliver(const at::Tensor& result) const;

 private:
  C10dBackend* link_;
  Backend* backend_;
  at::Device origin_;
  at::Device place_;
};

/// Gives `tensor` the values of its stand-in from `Route`, and tells autograd that it changed.
void write_back(const at::Tensor& tensor, const at::Tensor& stand_in);

/// As `tensor.to(device)`, but a copy from the host never waits for the GPU.
at::Tensor send_to(at::Device device, const at::Tensor& tensor);

/// Whether a tensor's memory is exactly its values, in order.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

/// Keeps autograd out of a collective's copies, whatever kind of tensor they touch.
class BelowAutograd : c10::impl::ExcludeDispatchKeyGuard {
 public:
  BelowAutograd() : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

}  // namespace lockstep::detail
