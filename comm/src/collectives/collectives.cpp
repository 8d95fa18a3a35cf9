#include "comm/src/collectives/collectives.h"

#include <cstring>

#include <ATen/ops/empty.h>

#include "comm/src/backends/reduction.h"
#include "comm/src/collectives/arguments.h"
#include "comm/src/collectives/route.h"

namespace lockstep::detail {
namespace {

/// For a call with an error, `tensor` may be undefined; the check throws.
Route check_and_route(GroupImpl& group, CollectiveCall& call, const at::Tensor& tensor) {
  if (tensor.defined()) Route::propose(group, call, tensor.device());
  const CheckHeader outcome = group.check(call);
  return {group, outcome, tensor.device()};
}

/// Checks a call whose data, if it is small and on the host, travels with the check. Unless the
/// outcome has `CheckHeader::no_payload`, every rank's data is then in the control channel.
CheckHeader check_with_data(GroupImpl& group, CollectiveCall& call, const at::Tensor& tensor) {
  if (!call.error.empty()) return group.check(call);
  Route::propose(group, call, tensor.device());
  const std::size_t bytes = tensor.nbytes();
  if (tensor.is_cpu() && is_plain(tensor) && bytes > 0 &&
      bytes <= group.control().payload_capacity()) {
    return group.check(call, {static_cast<const std::byte*>(tensor.const_data_ptr()), bytes});
  }
  call.header.flags |= CheckHeader::no_payload;
  return group.check(call);
}

}  // namespace

void broadcast(CheckedGroup& ranks, CollectiveCall call, const at::Tensor& tensor) {
  GroupImpl& group = GroupImpl::behind(ranks);
  const CallScope scope(call);
  const bool is_root = group.rank() == call.root;
  (is_root ? take_input : take_in_place)(call, tensor, group.size());
  const Route route = check_and_route(group, call, tensor);
  if (tensor.numel() == 0) return;
  const at::Tensor data = is_root ? route.input(tensor) : route.output(tensor);
  route.run(&Backend::broadcast, data, *call.root);
  if (!is_root) write_back(tensor, data);
}

CheckHeader all_reduce(CheckedGroup& ranks, CollectiveCall call, const at::Tensor& tensor) {
  GroupImpl& group = GroupImpl::behind(ranks);
  const CallScope scope(call);
  take_in_place(call, tensor, group.size());
  const CheckHeader outcome = check_with_data(group, call, tensor);
  if (!outcome.has(CheckHeader::no_payload)) {
    Sources sources(group.size());
    for (int rank = 0; rank < group.size(); ++rank) sources[rank] = group.control().payload(rank);
    reduce_buffers({bytes_of(tensor)}, sources, tensor.nbytes(), tensor.scalar_type(), *call.op);
    write_back(tensor, tensor);
  } else if (tensor.numel() > 0) {
    const Route route(group, outcome, tensor.device());
    const at::Tensor data = route.input(tensor);
    route.run(&Backend::all_reduce, data, *call.op);
    write_back(tensor, data);
  }
  return outcome;
}

void reduce(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor) {
  const CallScope scope(call);
  const bool is_root = group.rank() == call.root;
  (is_root ? take_in_place : take_input)(call, tensor, group.size());
  const Route route = check_and_route(group, call, tensor);
  if (tensor.numel() == 0) return;
  const at::Tensor data = route.input(tensor);
  route.run(&Backend::reduce, data, *call.op, *call.root);
  if (is_root) write_back(tensor, data);
}

at::Tensor reduce_scatter(GroupImpl& group, CollectiveCall call, const at::Tensor& parts) {
  const CallScope scope(call);
  take_parts(call, parts, group.size());
  const Route route = check_and_route(group, call, parts);
  const at::Tensor part = route.output(parts.sizes().slice(1), parts.scalar_type());
  if (part.numel() > 0) route.run(&Backend::reduce_scatter, part, route.input(parts), *call.op);
  return route.deliver(part);
}

void reduce_scatter_into(GroupImpl& group, CollectiveCall call, const at::Tensor& part,
                         const at::Tensor& parts) {
  const CallScope scope(call);
  take_part(call, part, parts, group.size());
  const Route route = check_and_route(group, call, parts);
  if (part.numel() == 0) return;
  const at::Tensor result =
      part.is_alias_of(parts) ? route.output(part.sizes(), part.scalar_type()) : route.output(part);
  route.run(&Backend::reduce_scatter, result, route.input(parts), *call.op);
  write_back(part, result);
}

at::Tensor all_to_all(GroupImpl& group, CollectiveCall call, const at::Tensor& parts,
                      const at::Tensor& room) {
  const CallScope scope(call);
  if (take_parts(call, parts, group.size())) Route::propose(group, call, parts.device());
  const CheckHeader outcome = group.check(call);
  const Route route = Route::point_to_point(group, outcome, parts.device(), std::nullopt);
  const at::Tensor sent = route.input(parts);
  const bool has_room = room.defined() && is_plain(room) && !overlap(room, sent);
  const at::Tensor received =
      has_room ? route.output(room) : route.output(parts.sizes(), parts.scalar_type());
  if (received.numel() > 0) route.run(&Backend::all_to_all, received, sent);
  return route.deliver(received);
}

Gathered gather(CheckedGroup& ranks, CollectiveCall call, const at::Tensor& tensor) {
  GroupImpl& group = GroupImpl::behind(ranks);
  const CallScope scope(call);
  take_input(call, tensor, group.size());
  const CheckHeader outcome = check_with_data(group, call, tensor);
  const Route route = Route::of_gather(group, outcome, tensor.device(), call.root);

  at::Tensor parts;
  if (call.root.value_or(group.rank()) == group.rank()) {
    at::DimVector shape{group.size()};
    shape.append(call.shape);
    parts = route.output(shape, tensor.scalar_type());
  }
  if (!outcome.has(CheckHeader::no_payload)) {
    const std::size_t bytes = tensor.nbytes();
    for (int rank = 0; parts.defined() && rank < group.size(); ++rank) {
      std::memcpy(bytes_of(parts) + rank * bytes, group.control().payload(rank), bytes);
    }
  } else if (tensor.numel() > 0 && call.root) {
    route.run(&Backend::gather, parts, route.input(tensor), *call.root);
  } else if (tensor.numel() > 0) {
    route.run(&Backend::all_gather, parts, route.input(tensor));
  }
  return {route.deliver(parts), outcome};
}

void all_gather_into(GroupImpl& group, CollectiveCall call, const at::Tensor& parts,
                     const at::Tensor& tensor) {
  const CallScope scope(call);
  take_result(call, parts, tensor, group.size());
  // The same check as that of `gather`, which other ranks may be calling.
  call.header.flags |= CheckHeader::no_payload;
  const Route route = check_and_route(group, call, tensor);
  if (tensor.numel() == 0) return;
  const at::Tensor result = route.output(parts);
  const at::Tensor own = route.input(tensor);
  const bool is_in_place = route.gathers_in_place() &&
                           own.const_data_ptr() == bytes_of(result) + group.rank() * own.nbytes();
  route.run(&Backend::all_gather, result, overlap(own, result) && !is_in_place ? own.clone() : own);
  write_back(parts, result);
}

at::Tensor scatter(GroupImpl& group, CollectiveCall call, const at::Tensor& parts) {
  const CallScope scope(call);
  const bool is_root = group.rank() == call.root;

  // Only the root knows what is coming, so it first tells the rest: dtype, place and shape.
  CollectiveCall opening = call;
  check_root(opening, group.size());
  std::vector<std::int64_t> own_fields;
  if (is_root && take_parts(opening, parts, group.size())) {
    own_fields = {static_cast<std::int64_t>(parts.scalar_type()), parts.is_cpu() ? 1 : 0};
    own_fields.insert(own_fields.end(), parts.sizes().begin() + 1, parts.sizes().end());
    opening.dtype.reset();
    opening.shape.clear();
  }
  opening.header.count = std::ssize(own_fields);
  const at::Tensor description = at::empty({group.check(opening).count}, at::kLong);
  std::ranges::copy(own_fields, description.data_ptr<std::int64_t>());
  group.host().broadcast(description, *call.root);
  const at::IntArrayRef fields(description.const_data_ptr<std::int64_t>(), description.numel());

  const at::Device default_device = fields[1] != 0 ? at::kCPU : group.device();
  const at::Device device = parts.defined() ? parts.device() : default_device;
  Route::propose(group, call, device);
  const Route route = Route::point_to_point(group, group.check(call), device, call.root);
  const at::Tensor part = route.output(fields.slice(2), static_cast<at::ScalarType>(fields[0]));
  if (part.numel() > 0) {
    route.run(&Backend::scatter, part, is_root ? route.input(parts) : at::Tensor(), *call.root);
  }
  return route.deliver(part);
}

Work start(GroupImpl& group, at::Device device, const std::vector<at::Tensor>& tensors,
           WorkQueue::Task calls) {
  if (group.size() == 1) return Work([&] { return Work::Result{calls()}; });
  const ProfilerRange range("an asynchronous call");
  return group.queue().submit(group.worker(), device, group.may_use_gpu_link(device), tensors,
                              std::move(calls));
}

}  // namespace lockstep::detail
