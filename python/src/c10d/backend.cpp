#include "python/src/c10d/backend.h"

#include <pybind11/chrono.h>

#include "python/src/interpreter.h"

namespace lockstep::python {
namespace {

using enum c10d::OpType;
using WorkPtr = Backend::WorkPtr;

Tensors flatten(const Backend::Lists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

/// FSDP's calls carry their module's name, since those of equal layers look alike.
CallSite site_of(c10d::OpType type) {
  return with_gil([type] {
    CallSite site = caller();
    if (type == _ALLGATHER_BASE || type == _REDUCE_SCATTER_BASE) {
      static const py::handle find =
          py::object(
              py::module_::import("lockstep._integrations.distributed.backend").attr("fsdp_module"))
              .release();
      site.label = from_text(find());
    }
    return site;
  });
}

}  // namespace

Backend::Backend(int rank, int size, std::unique_ptr<Scheduler> scheduler,
                 std::chrono::milliseconds timeout)
    : c10d::Backend(rank, size),
      scheduler_(std::move(scheduler)),
      options_(c10::make_intrusive<Options>("lockstep", timeout)) {}

Backend::~Backend() {
  // A forked child would wait for threads that it does not have.
  if (!process_.is_this_one()) std::ignore = scheduler_.release();
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  const GilReleased no_gil;
  scheduler_->set_timeout(options_->timeout = timeout);
}

void Backend::close(bool finishes) {
  const GilReleased no_gil;
  if (process_.is_this_one()) scheduler_->close(finishes);
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, getRank()) == 0) return {};
  // Some releases ask once for each kind of device.
  if (last_split_.first == options->group_name) {
    if (auto part = last_split_.second.lock()) return part;
  }
  std::vector<int> members;
  members.reserve(ranks.size());
  for (const int rank : ranks) members.push_back(scheduler_->world_ranks().at(rank));
  auto part = with_gil([&] {
    const auto self = c10::intrusive_ptr<c10d::Backend>::reclaim_copy(this);
    return py::module_::import("lockstep._integrations.distributed.backend")
        .attr("split")(self, options->group_name, members, options->timeout)
        .cast<c10::intrusive_ptr<c10d::Backend>>();
  });
  last_split_ = {options->group_name, c10::weak_intrusive_ptr<c10d::Backend>(part)};
  return part;
}

WorkPtr Backend::note(OperationPtr operation) {
  ++calls_;
  const std::scoped_lock lock(coalesced_mutex_);
  if (coalesced_) coalesced_->push_back(operation);
  return operation;
}

template <class CallOptions>
WorkPtr Backend::start(Operation::Kind kind, const CallOptions& options, Tensors inputs,
                       Tensors outputs, std::function<void(const Collectives&)> calls) {
  CallSite site = site_of(kind.type);
  const GilReleased no_gil;
  return note(scheduler_->start({kind, std::move(site), std::move(inputs), std::move(outputs),
                                 options.asyncOp, options.timeout, std::move(calls)}));
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return start({BARRIER, "lockstep:barrier"}, options, {}, {},
               [queued = detail::mark_stream(scheduler_->device())](const Collectives& core) {
                 core.barrier(queued);
               });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool waits_for_all) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  start({BARRIER, "lockstep:barrier"}, blocking, {}, {},
        [=](const Collectives& core) { core.monitored_barrier(waits_for_all); });
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return start(
      {BROADCAST, "lockstep:broadcast"}, options, tensors, tensors,
      [=](const Collectives& core) { core.broadcast(core.only(tensors), options.rootRank); });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return start(
      {ALLREDUCE, "lockstep:all_reduce"}, options, tensors, tensors,
      [=](const Collectives& core) { core.all_reduce(core.only(tensors), options.reduceOp); });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  return start({ALLREDUCE_COALESCED, "lockstep:all_reduce"}, options, tensors, tensors,
               [=](const Collectives& core) {
                 for (const at::Tensor& tensor : tensors) core.all_reduce(tensor, options.reduceOp);
               });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return start({REDUCE, "lockstep:reduce"}, options, tensors, tensors,
               [=](const Collectives& core) {
                 core.reduce(core.only(tensors), options.reduceOp, options.rootRank);
               });
}

WorkPtr Backend::allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  return start(
      {ALLGATHER, "lockstep:all_gather"}, options, inputs, flatten(outputs),
      [=](const Collectives& core) { core.all_gather(core.only(outputs), core.only(inputs)); });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  return start({_ALLGATHER_BASE, "lockstep:all_gather"}, options, {input}, {output},
               [=](const Collectives& core) { core.all_gather(output, input); });
}

WorkPtr Backend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  return start({ALLGATHER_COALESCED, "lockstep:all_gather"}, options, inputs, flatten(outputs),
               [=](const Collectives& core) {
                 // There is a list for each rank, with a tensor for each input.
                 for (const Tensors& list : outputs) core.require_count(list.size(), inputs.size());
                 for (std::size_t i = 0; i < inputs.size(); ++i) {
                   Tensors parts;
                   for (const Tensors& list : outputs) parts.push_back(list[i]);
                   core.all_gather(parts, inputs[i]);
                 }
               });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  return start({COALESCED, "lockstep:all_gather"}, options, inputs, outputs,
               [=](const Collectives& core) {
                 core.require_count(outputs.size(), inputs.size());
                 for (std::size_t i = 0; i < inputs.size(); ++i)
                   core.all_gather(outputs[i], inputs[i]);
               });
}

WorkPtr Backend::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return start({GATHER, "lockstep:gather"}, options, inputs, flatten(outputs),
               [=](const Collectives& core) {
                 core.gather(flatten(outputs), core.only(inputs), options.rootRank);
               });
}

WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& options) {
  return start({GATHER, "lockstep:gather"}, options, {input}, {output},
               [=](const Collectives& core) { core.gather(output, input, options.rootRank); });
}

WorkPtr Backend::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  return start({SCATTER, "lockstep:scatter"}, options, flatten(inputs), outputs,
               [=](const Collectives& core) {
                 core.scatter(core.only(outputs), flatten(inputs), options.rootRank);
               });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  return start({REDUCE_SCATTER, "lockstep:reduce_scatter"}, options, flatten(inputs), outputs,
               [=](const Collectives& core) {
                 core.reduce_scatter(core.only(outputs), core.only(inputs), options.reduceOp);
               });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  return start(
      {_REDUCE_SCATTER_BASE, "lockstep:reduce_scatter"}, options, {input}, {output},
      [=](const Collectives& core) { core.reduce_scatter(output, input, options.reduceOp); });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  return start({COALESCED, "lockstep:reduce_scatter"}, options, inputs, outputs,
               [=](const Collectives& core) {
                 core.require_count(outputs.size(), inputs.size());
                 for (std::size_t i = 0; i < inputs.size(); ++i)
                   core.reduce_scatter(outputs[i], inputs[i], options.reduceOp);
               });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<std::int64_t>& output_rows,
                               std::vector<std::int64_t>& input_rows,
                               const c10d::AllToAllOptions& options) {
  return start(
      {ALLTOALL_BASE, "lockstep:all_to_all"}, options, {input}, {output},
      [=](const Collectives& core) { core.all_to_all(output, input, output_rows, input_rows); });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return start({ALLTOALL, "lockstep:all_to_all"}, options, inputs, outputs,
               [=](const Collectives& core) { core.all_to_all(outputs, inputs); });
}

WorkPtr Backend::transfer(
    Operation::Kind kind, const Tensors& tensors,
    const std::function<void(Messages&, const OperationPtr&, CallSite)>& post) {
  const CallSite site = site_of(kind.type);
  const GilReleased no_gil;
  if (tensors.size() != 1) {
    detail::throw_locally(
        detail::CollectiveCall{"a send or a receive", site}.describe(),
        "expected one tensor, got a list of another length. Make a call for each.");
  }
  auto operation = c10::make_intrusive<Operation>(getRank(), kind, site, tensors, tensors);
  scheduler_->transfer(kind, site, [&](Messages& messages) { post(messages, operation, site); });
  return note(std::move(operation));
}

WorkPtr Backend::send(Tensors& tensors, int to, int tag) {
  return transfer({SEND, "lockstep:send"}, tensors,
                  [&](Messages& messages, const OperationPtr& operation, CallSite site) {
                    messages.send(operation, tensors.front(), to, tag, std::move(site));
                  });
}

WorkPtr Backend::receive(const Tensors& tensors, std::optional<int> from, int tag) {
  return transfer({from ? RECV : RECVANYSOURCE, from ? "lockstep:recv" : "lockstep:recvAnySource"},
                  tensors, [&](Messages& messages, const OperationPtr& operation, CallSite site) {
                    messages.recv(operation, tensors.front(), from, tag, std::move(site));
                  });
}

void Backend::startCoalescing() {
  const std::scoped_lock lock(coalesced_mutex_);
  coalesced_.emplace();
}

WorkPtr Backend::endCoalescing() {
  std::unique_lock lock(coalesced_mutex_);
  const auto parts = std::exchange(coalesced_, std::nullopt).value_or(std::vector<OperationPtr>());
  lock.unlock();
  return Operation::all_of(getRank(), site_of(COALESCED), parts);
}

}  // namespace lockstep::python
