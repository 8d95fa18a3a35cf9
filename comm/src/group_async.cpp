// Each asynchronous form runs the blocking one on the group's worker.

#include <c10/core/GradMode.h>

#include <lockstep/group.h>

#include "comm/src/collectives/collectives.h"
#include "comm/src/collectives/point_to_point.h"

namespace lockstep {

using detail::PendingState;
using detail::Transfer;

struct detail::PendingState {
  static Pending of(std::shared_ptr<GroupImpl> group, Work work) {
    return Pending(std::make_shared<PendingState>(std::move(group), std::move(work)));
  }

  /// Starts `call(group)`, which uses `tensors`.
  template <class Call, class Result = std::invoke_result_t<Call, const Group&>>
  static std::conditional_t<std::is_void_v<Result>, Pending, PendingResult<Result>> of(
      const std::shared_ptr<GroupImpl>& group, const std::vector<at::Tensor>& tensors,
      const Call& call) {
    // It must not own the group, whose destructor waits for the worker.
    const Group unowned = GroupAccess::wrap({std::shared_ptr<void>(), group.get()});
    const auto task = [=,
                       has_grad_mode = c10::GradMode::is_enabled()]() -> std::vector<at::Tensor> {
      const c10::AutoGradMode callers(has_grad_mode);
      if constexpr (std::is_void_v<Result>) {
        call(unowned);
        return {};
      } else {
        return {call(unowned)};
      }
    };
    // Where a scatter passes no tensor, its result may be on this rank's device.
    const at::Device device = tensors.empty()             ? at::kCPU
                              : tensors.front().defined() ? tensors.front().device()
                                                          : group->device();
    Pending pending = of(group, start(*group, device, tensors, task));
    if constexpr (std::is_void_v<Result>) {
      return pending;
    } else {
      return PendingResult<Result>(std::move(pending));
    }
  }

  std::shared_ptr<GroupImpl> group;
  Work work;
};

Pending::Pending(std::shared_ptr<PendingState> state) : state_(std::move(state)) {}

bool Pending::is_ready() const {
  return state_->work.is_ready();
}

void Pending::wait() {
  std::ignore = wait_for_results();
}

std::vector<at::Tensor> Pending::wait_for_results() {
  try {
    return state_->work.wait();
  } catch (const CommunicationError&) {
    state_->group->job().diagnostics.device_failure.note_thrown();
    throw;
  }
}

Pending Group::barrier_async(CallSite site) const {
  return PendingState::of(impl_, {}, [=](const Group& group) { group.barrier(site); });
}

Pending Group::broadcast_async(const at::Tensor& tensor, int root, CallSite site) const {
  return PendingState::of(impl_, {tensor},
                          [=](const Group& group) { group.broadcast(tensor, root, site); });
}

Pending Group::all_reduce_async(const at::Tensor& tensor, Reduce op, CallSite site) const {
  return PendingState::of(impl_, {tensor},
                          [=](const Group& group) { group.all_reduce(tensor, op, site); });
}

Pending Group::reduce_async(const at::Tensor& tensor, Reduce op, int root, CallSite site) const {
  return PendingState::of(impl_, {tensor},
                          [=](const Group& group) { group.reduce(tensor, op, root, site); });
}

PendingTensor Group::all_gather_async(const at::Tensor& tensor, CallSite site) const {
  return PendingState::of(impl_, {tensor},
                          [=](const Group& group) { return group.all_gather(tensor, site); });
}

Pending Group::all_gather_into_async(const at::Tensor& parts, const at::Tensor& tensor,
                                     CallSite site) const {
  return PendingState::of(impl_, {parts, tensor},
                          [=](const Group& group) { group.all_gather_into(parts, tensor, site); });
}

PendingTensors Group::all_gather_ragged_async(const at::Tensor& tensor, CallSite site) const {
  return PendingState::of(
      impl_, {tensor}, [=](const Group& group) { return group.all_gather_ragged(tensor, site); });
}

PendingTensor Group::gather_async(const at::Tensor& tensor, int root, CallSite site) const {
  return PendingState::of(impl_, {tensor},
                          [=](const Group& group) { return group.gather(tensor, root, site); });
}

PendingTensors Group::gather_ragged_async(const at::Tensor& tensor, int root, CallSite site) const {
  return PendingState::of(
      impl_, {tensor}, [=](const Group& group) { return group.gather_ragged(tensor, root, site); });
}

PendingTensor Group::scatter_async(const at::Tensor& parts, int root, CallSite site) const {
  return PendingState::of(impl_, {parts},
                          [=](const Group& group) { return group.scatter(parts, root, site); });
}

PendingTensor Group::reduce_scatter_async(const at::Tensor& parts, Reduce op, CallSite site) const {
  return PendingState::of(
      impl_, {parts}, [=](const Group& group) { return group.reduce_scatter(parts, op, site); });
}

Pending Group::reduce_scatter_into_async(const at::Tensor& part, const at::Tensor& parts, Reduce op,
                                         CallSite site) const {
  return PendingState::of(impl_, {part, parts}, [=](const Group& group) {
    group.reduce_scatter_into(part, parts, op, site);
  });
}

PendingTensor Group::all_to_all_async(const at::Tensor& parts, CallSite site) const {
  return PendingState::of(impl_, {parts},
                          [=](const Group& group) { return group.all_to_all(parts, site); });
}

PendingTensors Group::all_to_all_ragged_async(const std::vector<at::Tensor>& parts,
                                              CallSite site) const {
  return PendingState::of(impl_, parts,
                          [=](const Group& group) { return group.all_to_all_ragged(parts, site); });
}

Pending Group::send_async(const at::Tensor& tensor, int to, CallSite site) const {
  return PendingState::of(impl_,
                          Transfer(*impl_, Transfer::send, to, std::move(site)).start(tensor));
}

Pending Group::recv_async(const at::Tensor& tensor, int from, CallSite site) const {
  return PendingState::of(impl_,
                          Transfer(*impl_, Transfer::recv, from, std::move(site)).start(tensor));
}

}  // namespace lockstep
