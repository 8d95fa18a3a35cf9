#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <lockstep/group.h>

#include "comm/src/collectives/arguments.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/util/text.h"

namespace lockstep {

using detail::CollectiveCall;

struct detail::PendingState {
  std::shared_ptr<GroupImpl> group;
  Work work;
};

namespace {

CollectiveCall users_call(std::string_view operation, CallSite&& site,
                          std::optional<Reduce> op = {}, std::optional<int> root = {}) {
  return {.operation = operation,
          .site = std::move(site),
          .op = op,
          .root = root,
          .is_users_data = true};
}

/// Not an error, since the result may be only for a log, or the program may make up for it.
void warn_if_in_graph(detail::GroupImpl& group, const at::Tensor& tensor, const CallSite& site) {
  if (!tensor.defined() || !tensor.requires_grad() || !c10::GradMode::is_enabled() ||
      group.size() == 1 || group.rank() != 0 ||
      std::exchange(group.job().has_warned_of_gathered_graph, true)) {
    return;
  }
  detail::notify(fmt::format(
      "rank {}, in all_gather at {}: the tensor needs a gradient, but autograd does not see a "
      "gather, so a loss of the result gets only a part of its gradient. Pass tensor.detach(). For "
      "a loss over the global batch, see \"Losses across ranks\" in the manual's page on training.",
      group.world_rank(), detail::describe(site)));
}

}  // namespace

Group::Group(std::shared_ptr<detail::GroupImpl> impl) : impl_(std::move(impl)) {}

int Group::rank() const {
  return impl_->rank();
}

int Group::size() const {
  return impl_->size();
}

at::Device Group::device() const {
  return impl_->device();
}

Group Group::node() const {
  return Group(impl_->node());
}

Group Group::split(int color, CallSite site) const {
  CollectiveCall call{.operation = "split", .site = std::move(site)};
  impl_->check(call);
  return Group(impl_->split(color));
}

Group Group::split_every(int n, CallSite site) const {
  const std::string operation = fmt::format("split_every({})", n);
  CollectiveCall call{.operation = operation,
                      .site = std::move(site),
                      .error = detail::split_every_problem(size(), n)};
  impl_->check(call);
  return Group(impl_->split_every(n));
}

void Group::barrier(CallSite site) const {
  CollectiveCall call{.operation = "barrier", .site = std::move(site)};
  impl_->check(call);
}

void Group::broadcast(const at::Tensor& tensor, int root, CallSite site) const {
  detail::broadcast(*impl_, users_call("broadcast", std::move(site), {}, root), tensor);
}

void Group::all_reduce(const at::Tensor& tensor, Reduce op, CallSite site) const {
  detail::all_reduce(*impl_, users_call("all_reduce", std::move(site), op), tensor);
}

Pending Group::all_reduce_async(const at::Tensor& tensor, Reduce op, CallSite site) const {
  const CollectiveCall call = users_call("all_reduce", std::move(site), op);
  const detail::Work work = detail::start(*impl_, tensor.defined() ? tensor.device() : at::kCPU,
                                          {tensor}, [&group = *impl_, call, tensor] {
                                            detail::all_reduce(group, call, tensor);
                                            return std::vector<at::Tensor>();
                                          });
  return Pending(std::make_shared<detail::PendingState>(impl_, work));
}

void Group::reduce(const at::Tensor& tensor, Reduce op, int root, CallSite site) const {
  detail::reduce(*impl_, users_call("reduce", std::move(site), op, root), tensor);
}

at::Tensor Group::all_gather(const at::Tensor& tensor, CallSite site) const {
  warn_if_in_graph(*impl_, tensor, site);
  return detail::gather(*impl_, users_call("all_gather", std::move(site)), tensor).parts;
}

void Group::all_gather_into(const at::Tensor& parts, const at::Tensor& tensor,
                            CallSite site) const {
  warn_if_in_graph(*impl_, tensor, site);
  detail::all_gather_into(*impl_, users_call("all_gather", std::move(site)), parts, tensor);
}

std::vector<at::Tensor> Group::all_gather_ragged(const at::Tensor& tensor, CallSite site) const {
  warn_if_in_graph(*impl_, tensor, site);
  return detail::gather_ragged(*impl_, users_call("all_gather_ragged", std::move(site)), tensor);
}

at::Tensor Group::gather(const at::Tensor& tensor, int root, CallSite site) const {
  return detail::gather(*impl_, users_call("gather", std::move(site), {}, root), tensor).parts;
}

std::vector<at::Tensor> Group::gather_ragged(const at::Tensor& tensor, int root,
                                             CallSite site) const {
  return detail::gather_ragged(*impl_, users_call("gather_ragged", std::move(site), {}, root),
                               tensor);
}

at::Tensor Group::scatter(const at::Tensor& parts, int root, CallSite site) const {
  return detail::scatter(*impl_, users_call("scatter", std::move(site), {}, root), parts);
}

at::Tensor Group::reduce_scatter(const at::Tensor& parts, Reduce op, CallSite site) const {
  return detail::reduce_scatter(*impl_, users_call("reduce_scatter", std::move(site), op), parts);
}

at::Tensor Group::all_to_all(const at::Tensor& parts, CallSite site) const {
  return detail::all_to_all(*impl_, users_call("all_to_all", std::move(site)), parts);
}

at::Tensor Group::tensor_of(const void* value, at::ScalarType dtype) {
  at::Tensor tensor = at::empty({}, dtype);
  std::memcpy(tensor.data_ptr(), value, tensor.nbytes());
  return tensor;
}

Pending::Pending(std::shared_ptr<detail::PendingState> state) : state_(std::move(state)) {}

bool Pending::is_ready() const {
  return state_->work.is_ready();
}

void Pending::wait() {
  try {
    state_->work.wait();
  } catch (const CommunicationError&) {
    state_->group->job().diagnostics.device_failure.note_thrown();
    throw;
  }
}

}  // namespace lockstep
