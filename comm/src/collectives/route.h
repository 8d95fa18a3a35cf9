#pragma once

#include "comm/src/backends/host_copy/staging.h"
#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

/// The way that one checked call takes: NCCL if every rank can use it, and else the host.
class Route : public Staging {
 public:
  /// Before the check. Notes in `call` whether this rank's tensor, on `device`, could take NCCL.
  static void propose(GroupImpl& group, CollectiveCall& call, at::Device device);

  /// Collective. `outcome` is the check's merged header.
  Route(GroupImpl& group, const CheckHeader& outcome, at::Device device);

  /// Collective. For a call that NCCL makes of sends: between `root` and each rank, or without one
  /// between all pairs.
  static Route point_to_point(GroupImpl& group, const CheckHeader& outcome, at::Device device,
                              std::optional<int> root);
  /// The first for a gather to all ranks, and the second for one to a `root`.
  static Route of_gather(GroupImpl& group, const CheckHeader& outcome, at::Device device,
                         std::optional<int> root) {
    return root ? point_to_point(group, outcome, device, root) : Route(group, outcome, device);
  }

  /// Calls one of the back end's collectives. Later work on the current stream sees its result.
  template <class Method, class... Arguments>
  void run(Method collective, const Arguments&... arguments) const {
    if (nccl_ == nullptr) return (group_.host().*collective)(arguments...);
    group_.queue().launch(*nccl_, call_, [&] { (nccl_->*collective)(arguments...); }).wait();
  }

  /// Null on a route through the host.
  [[nodiscard]] C10dBackend* nccl() const { return nccl_; }

 private:
  GroupImpl& group_;
  C10dBackend* nccl_ = nullptr;
  Waiter::Call call_;
};

}  // namespace lockstep::detail
