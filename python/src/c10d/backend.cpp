#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "python/src/bindings.h"
#include "python/src/c10d/scheduler.h"
#include "python/src/open_world.h"

namespace lockstep::python {
namespace {

using enum c10d::OpType;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Lists = std::vector<Tensors>;

Tensors flatten(const Lists& lists) {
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

/// The back end of `init_process_group("lockstep")`, for one group. Where PyTorch has renamed a
/// method, the new name calls the old one.
class Backend final : public c10d::Backend {
 public:
  Backend(int rank, int size, std::unique_ptr<Scheduler> scheduler,
          std::chrono::milliseconds timeout)
      : c10d::Backend(rank, size),
        scheduler_(std::move(scheduler)),
        options_(c10::make_intrusive<Options>("lockstep", timeout)) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() override {
    // A forked child would wait for threads that it does not have.
    if (!process_.is_this_one()) std::ignore = scheduler_.release();
  }

  [[nodiscard]] const Scheduler& scheduler() const { return *scheduler_; }

  // NOLINTNEXTLINE(readability-const-return-type): c10d has fixed it.
  const std::string getBackendName() const override { return "lockstep"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }
  bool supportsSplitting() const override { return true; }
  void shutdown() override { close(/*finishes=*/true); }
  void abort() override { close(/*finishes=*/false); }

  /// See `Scheduler::close`.
  void close(bool finishes) {
    const GilReleased no_gil;
    if (process_.is_this_one()) scheduler_->close(finishes);
  }

  void setTimeout(std::chrono::milliseconds timeout) override {
    const GilReleased no_gil;
    scheduler_->set_timeout(options_->timeout = timeout);
  }

  /// Only the new group's ranks take part.
  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& /*store*/, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) override {
    if (std::ranges::count(ranks, getRank()) == 0) return {};
    // Some releases ask once for each kind of device.
    if (last_split_.first == options->group_name) {
      if (auto part = last_split_.second.lock()) return part;
    }
    std::vector<int> members;
    members.reserve(ranks.size());
    for (const int rank : ranks) members.push_back(scheduler_->world_ranks().at(rank));
    auto part = with_gil([&] {
      const auto self = BackendPtr::reclaim_copy(this);
      return py::module_::import("lockstep._integrations.distributed.backend")
          .attr("split")(self, options->group_name, members, options->timeout)
          .cast<BackendPtr>();
    });
    last_split_ = {options->group_name, c10::weak_intrusive_ptr<c10d::Backend>(part)};
    return part;
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    const at::Device device = scheduler_->device();
    leave_unused_gpu(device);
    return start({BARRIER, "lockstep:barrier"}, options, {}, {},
                 [device, queued = detail::mark_stream(device)](const Collectives& core) {
                   // The group's worker may be the thread that destroys the event.
                   leave_unused_gpu(device);
                   core.barrier(queued);
                 });
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool waits_for_all) override {
    c10d::BarrierOptions blocking = options;
    blocking.asyncOp = false;
    start({BARRIER, "lockstep:barrier"}, blocking, {}, {},
          [=](const Collectives& core) { core.monitored_barrier(waits_for_all); });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start(
        {BROADCAST, "lockstep:broadcast"}, options, tensors, tensors,
        [=](const Collectives& core) { core.broadcast(core.only(tensors), options.rootRank); });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start(
        {ALLREDUCE, "lockstep:all_reduce"}, options, tensors, tensors,
        [=](const Collectives& core) { core.all_reduce(core.only(tensors), options.reduceOp); });
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return start({ALLREDUCE_COALESCED, "lockstep:all_reduce"}, options, tensors, tensors,
                 [=](const Collectives& core) {
                   for (const at::Tensor& tensor : tensors)
                     core.all_reduce(tensor, options.reduceOp);
                 });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return start({REDUCE, "lockstep:reduce"}, options, tensors, tensors,
                 [=](const Collectives& core) {
                   core.reduce(core.only(tensors), options.reduceOp, options.rootRank);
                 });
  }

  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return start(
        {ALLGATHER, "lockstep:all_gather"}, options, inputs, flatten(outputs),
        [=](const Collectives& core) { core.all_gather(core.only(outputs), core.only(inputs)); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return start({_ALLGATHER_BASE, "lockstep:all_gather"}, options, {input}, {output},
                 [=](const Collectives& core) { core.all_gather(output, input); });
  }

  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return start({ALLGATHER_COALESCED, "lockstep:all_gather"}, options, inputs, flatten(outputs),
                 [=](const Collectives& core) {
                   // There is a list for each rank, with a tensor for each input.
                   for (const Tensors& list : outputs)
                     core.require_count(list.size(), inputs.size());
                   for (std::size_t i = 0; i < inputs.size(); ++i) {
                     Tensors parts;
                     for (const Tensors& list : outputs) parts.push_back(list[i]);
                     core.all_gather(parts, inputs[i]);
                   }
                 });
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return start({COALESCED, "lockstep:all_gather"}, options, inputs, outputs,
                 [=](const Collectives& core) {
                   core.require_count(outputs.size(), inputs.size());
                   for (std::size_t i = 0; i < inputs.size(); ++i)
                     core.all_gather(outputs[i], inputs[i]);
                 });
  }

  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return start({GATHER, "lockstep:gather"}, options, inputs, flatten(outputs),
                 [=](const Collectives& core) {
                   core.gather(flatten(outputs), core.only(inputs), options.rootRank);
                 });
  }

  // NOLINTNEXTLINE(modernize-use-override): older releases have none to override.
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
    return start({GATHER, "lockstep:gather"}, options, {input}, {output},
                 [=](const Collectives& core) { core.gather(output, input, options.rootRank); });
  }

  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    return start({SCATTER, "lockstep:scatter"}, options, flatten(inputs), outputs,
                 [=](const Collectives& core) {
                   core.scatter(core.only(outputs), flatten(inputs), options.rootRank);
                 });
  }

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return start({REDUCE_SCATTER, "lockstep:reduce_scatter"}, options, flatten(inputs), outputs,
                 [=](const Collectives& core) {
                   core.reduce_scatter(core.only(outputs), core.only(inputs), options.reduceOp);
                 });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return start(
        {_REDUCE_SCATTER_BASE, "lockstep:reduce_scatter"}, options, {input}, {output},
        [=](const Collectives& core) { core.reduce_scatter(output, input, options.reduceOp); });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return start({COALESCED, "lockstep:reduce_scatter"}, options, inputs, outputs,
                 [=](const Collectives& core) {
                   core.require_count(outputs.size(), inputs.size());
                   for (std::size_t i = 0; i < inputs.size(); ++i)
                     core.reduce_scatter(outputs[i], inputs[i], options.reduceOp);
                 });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_rows,
                        std::vector<std::int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override {
    return start(
        {ALLTOALL_BASE, "lockstep:all_to_all"}, options, {input}, {output},
        [=](const Collectives& core) { core.all_to_all(output, input, output_rows, input_rows); });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return start({ALLTOALL, "lockstep:all_to_all"}, options, inputs, outputs,
                 [=](const Collectives& core) { core.all_to_all(outputs, inputs); });
  }

  WorkPtr send(Tensors& tensors, int to, int tag) override {
    return transfer({SEND, "lockstep:send"}, tensors, to, tag);
  }

  WorkPtr recv(Tensors& tensors, int from, int tag) override {
    return transfer({RECV, "lockstep:recv"}, tensors, from, tag);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return transfer({RECVANYSOURCE, "lockstep:recvAnySource"}, tensors, std::nullopt, tag);
  }

  /// Calls start as they come, since sends need no grouping here. The end only joins them.
  void startCoalescing() override {
    const std::scoped_lock lock(coalesced_mutex_);
    coalesced_.emplace();
  }

  WorkPtr endCoalescing() override {
    std::unique_lock lock(coalesced_mutex_);
    const auto parts =
        std::exchange(coalesced_, std::nullopt).value_or(std::vector<OperationPtr>());
    lock.unlock();
    return Operation::all_of(getRank(), site_of(COALESCED), parts);
  }

 private:
  WorkPtr note(OperationPtr operation) {
    ++calls_;
    const std::scoped_lock lock(coalesced_mutex_);
    if (coalesced_) coalesced_->push_back(operation);
    return operation;
  }

  template <class CallOptions>
  WorkPtr start(Operation::Kind kind, const CallOptions& options, Tensors inputs, Tensors outputs,
                std::function<void(const Collectives&)> calls) {
    CallSite site = site_of(kind.type);
    const GilReleased no_gil;
    return note(scheduler_->start({kind, std::move(site), std::move(inputs), std::move(outputs),
                                   options.asyncOp, options.timeout, std::move(calls)}));
  }

  WorkPtr transfer(Operation::Kind kind, const Tensors& tensors, std::optional<int> peer, int tag) {
    const CallSite site = site_of(kind.type);
    const GilReleased no_gil;
    return note(scheduler_->transfer(kind, site, tensors, peer, tag));
  }

  std::unique_ptr<Scheduler> scheduler_;
  detail::OwnerProcess process_;
  c10::intrusive_ptr<Options> options_;
  std::atomic<std::uint64_t> calls_ = 0;
  /// With its group's name.
  std::pair<std::string, c10::weak_intrusive_ptr<c10d::Backend>> last_split_{"", BackendPtr()};
  std::mutex coalesced_mutex_;
  std::optional<std::vector<OperationPtr>> coalesced_;
};

/// For a job that c10d has started. Its ranks end apart, and a GPU that it uses stays current.
void adapt_to_c10d(const OpenWorld& world, at::DeviceIndex current_gpu) {
  detail::Diagnostics& job = detail::GroupAccess::state(*world.get()).job().diagnostics;
  job.hang_detector.ranks_end_apart = true;
  job.timeouts.remedy = "the timeout of init_process_group or new_group";
  const at::Device own = world.get()->device();
  if (own.is_cpu()) return;
  c10::impl::VirtualGuardImpl(own.type()).uncheckedSetDevice({own.type(), current_gpu});
  leave_unused_gpu(own);
}

BackendPtr make_backend(const OpenWorld& world, const std::string& name,
                        const std::vector<int>& ranks, Seconds timeout, bool has_jobs_timeout,
                        CallSite site) {
  const auto rank = std::ranges::find(ranks, world.get()->rank()) - ranks.begin();
  const std::chrono::milliseconds limit = in_milliseconds(timeout);
  auto scheduler = std::make_unique<Scheduler>(
      world.get(), name, ranks, has_jobs_timeout ? std::nullopt : std::optional(limit),
      std::move(site));
  return c10::make_intrusive<Backend>(rank, ranks.size(), std::move(scheduler), limit);
}

}  // namespace

void bind_backend(py::module_& module) {
  // c10d calls this on the ranks outside a new group, since NCCL needs those for a split.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def("perform_nocolor_split", [](const Backend& /*parent*/, at::Device /*device*/) {});
  module.def("adapt_to_c10d", adapt_to_c10d);
  module.def("make_backend", make_backend, WithoutGil());
  module.def("job_of", [](const BackendPtr& backend) -> std::optional<OpenWorld> {
    std::shared_ptr<World> job = dynamic_cast<Backend&>(*backend).scheduler().job();
    if (!job) return std::nullopt;
    return OpenWorld(std::move(job));
  });
  module.def("is_open", [](const BackendPtr& backend) {
    return dynamic_cast<Backend&>(*backend).scheduler().job() != nullptr;
  });
  module.def("close_backend", [](const BackendPtr& backend, bool finishes) {
    dynamic_cast<Backend&>(*backend).close(finishes);
  });
}

}  // namespace lockstep::python
