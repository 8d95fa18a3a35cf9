#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/group.h>

#include "comm/internal/profiling.h"
#include "comm/internal/text.h"
#include "comm/src/collectives/arguments.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/collectives/point_to_point.h"

namespace lockstep {

using detail::CollectiveCall;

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
void warn_if_in_graph(detail::GroupImpl& group, const at::Tensor& tensor, const CallSite& site,
                      std::string_view operation = "all_gather") {
  if (!tensor.defined() || !tensor.requires_grad() || !c10::GradMode::is_enabled() ||
      group.size() == 1 || group.rank() != 0 ||
      group.job().has_warned_of_gathered_graph.exchange(true)) {
    return;
  }
  detail::advise(
      fmt::format("rank {0}, in {1} at {2}: the tensor needs a gradient, but autograd does "
                  "not see this gather, so a loss of the result gets only a part of its gradient. "
                  "Call {3}{1}, or pass tensor.detach().",
                  group.world_rank(), operation, detail::describe(site),
                  detail::spelled("lockstep::differentiable::")));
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

std::optional<Group> Group::subgroup(std::vector<int> ranks, CallSite site) const {
  std::ranges::sort(ranks);
  const std::string operation = fmt::format("subgroup({})", fmt::join(ranks, ", "));
  CollectiveCall call{.operation = operation, .site = std::move(site)};
  if (ranks.empty() || ranks.front() < 0 || ranks.back() >= size() ||
      std::ranges::adjacent_find(ranks) != ranks.end())
    call.set_error(fmt::format(
        "expected some of the ranks from 0 to {}, each once. Correct the list.", size() - 1));
  impl_->check(call);
  const auto members = impl_->subgroup(ranks);
  return members ? std::optional(Group(members)) : std::nullopt;
}

at::Tensor Group::allocate_shared(at::IntArrayRef shape, at::ScalarType dtype,
                                  CallSite site) const {
  CollectiveCall call = users_call("allocate_shared", std::move(site));
  call.dtype = dtype;
  call.shape = shape;
  std::int64_t numel = 0;
  // On the meta device, ATen checks the shape and allocates nothing.
  call.attempt([&] { numel = at::empty(shape, at::device(at::kMeta).dtype(dtype)).numel(); });
  impl_->check(call);
  at::Tensor memory = impl_->host().allocate_shared(numel, dtype);
  call.attempt([&] { memory = memory.defined() ? memory.view(shape) : at::zeros(shape, dtype); });
  impl_->check(call);
  return memory;
}

void Group::barrier(CallSite site) const {
  CollectiveCall call{.operation = "barrier", .site = std::move(site)};
  const detail::ProfilerRange range(call.operation);
  impl_->check(call);
}

void Group::broadcast(const at::Tensor& tensor, int root, CallSite site) const {
  detail::broadcast(*impl_, users_call("broadcast", std::move(site), {}, root), tensor);
}

void Group::all_reduce(const at::Tensor& tensor, Reduce op, CallSite site) const {
  detail::all_reduce(*impl_, users_call("all_reduce", std::move(site), op), tensor);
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
  warn_if_in_graph(*impl_, tensor, site, "all_gather_ragged");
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

void Group::reduce_scatter_into(const at::Tensor& part, const at::Tensor& parts, Reduce op,
                                CallSite site) const {
  detail::reduce_scatter_into(*impl_, users_call("reduce_scatter", std::move(site), op), part,
                              parts);
}

std::vector<at::Tensor> Group::all_to_all_ragged(const std::vector<at::Tensor>& parts,
                                                 CallSite site) const {
  return detail::all_to_all_ragged(*impl_, users_call("all_to_all_ragged", std::move(site)), parts);
}

void Group::send(const at::Tensor& tensor, int to, CallSite site) const {
  detail::Transfer(*impl_, detail::Transfer::send, to, std::move(site)).run(tensor);
}

void Group::recv(const at::Tensor& tensor, int from, CallSite site) const {
  detail::Transfer(*impl_, detail::Transfer::recv, from, std::move(site)).run(tensor);
}

at::Tensor Group::tensor_of(const void* value, at::ScalarType dtype) {
  at::Tensor tensor = at::empty({}, dtype);
  std::memcpy(tensor.data_ptr(), value, tensor.nbytes());
  return tensor;
}

}  // namespace lockstep
