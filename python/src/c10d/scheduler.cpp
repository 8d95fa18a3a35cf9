#include "python/src/c10d/scheduler.h"

#include <unistd.h>

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"

namespace lockstep::python {
namespace {

/// The scheduler for which this thread is running a future's callbacks.
thread_local const Scheduler* completing = nullptr;

/// A wait proves no deadlock while another of the program's threads could yet make the call that
/// ends it. Autograd's threads only stand in for the thread that called backward.
void count_calling_thread() {
  struct Count {
    Count() { ++detail::runnable_threads; }
    Count(const Count&) = delete;
    Count& operator=(const Count&) = delete;
    ~Count() { --detail::runnable_threads; }
  };
  thread_local const bool is_main = gettid() == getpid();
  if (is_main || detail::is_background_thread || torch::autograd::get_current_graph_task_id() >= 0)
    return;
  thread_local const Count count;
}

/// DDP waits for its buckets' futures at the end of backward, where no span of ours could see it.
void profile_wait_after_backward(const OperationPtr& operation) {
  if (detail::timeline == nullptr || torch::autograd::get_current_graph_task_id() < 0) return;
  torch::autograd::Engine::get_default_engine().queue_callback([future = operation->getFuture()] {
    future->addCallback(
        [span = std::make_shared<detail::Span>(detail::Span::blocked, "the end of backward")](
            c10::ivalue::Future& /*future*/) mutable { span.reset(); });
  });
}

}  // namespace

void leave_unused_gpu(at::Device device) {
  if (device.is_cpu()) return;
  const at::Device current = c10::impl::VirtualGuardImpl(device.type()).getDevice();
  if (current != device && !at::detail::getCUDAHooks().hasPrimaryContext(current.index()))
    detail::use_on_this_thread(device);
}

Scheduler::Scheduler(std::shared_ptr<World> world, const std::string& name,
                     const std::vector<int>& world_ranks,
                     std::optional<std::chrono::milliseconds> timeout, CallSite site)
    : world_(std::move(world)),
      device_(world_->device()),
      world_ranks_(world_ranks),
      order_(world_ranks),
      timeout_(timeout) {
  std::vector<int> members = world_ranks;
  std::ranges::sort(members);
  const std::string operation = fmt::format("new_group({})", fmt::join(world_ranks, ", "));
  group_ = detail::GroupAccess::state(*world_).new_group(
      name, members, {.operation = operation, .site = std::move(site)});
  group_->waiter().set_timeout(timeout_);
  group_->keeps_half = true;
  messages_ = std::make_shared<Messages>(*group_, order_);
}

std::shared_ptr<World> Scheduler::job() const {
  const std::shared_lock lifetime(lifetime_);
  return is_open_ ? world_ : nullptr;
}

void Scheduler::set_timeout(std::chrono::milliseconds timeout) {
  const std::scoped_lock turn(turn_);
  if (!is_open_) return;
  group_->worker().drain();
  group_->waiter().set_timeout(timeout_ = timeout);
}

void Scheduler::require_open(std::string_view operation, const CallSite& site) const {
  if (is_open_) return;
  detail::throw_locally(detail::CollectiveCall{operation, site}.describe(),
                        "its process group has been destroyed. Destroy it after its last use.");
}

void Scheduler::warn_of_other_gpu(at::Device device, const CallSite& site) {
  if (device.is_cpu() || device == device_ || !group_->may_use_gpu_link(device_) ||
      std::exchange(has_warned_, true))
    return;
  detail::advise(
      fmt::format("rank {}, at {}: a tensor on {} goes through host memory, since this rank's GPU "
                  "is {}. If the "
                  "rank computes there, pass that as device_id to init_process_group.",
                  group_->world_rank(), detail::describe(site), device.str(), device_.str()));
}

void Scheduler::note_call(Operation::Kind kind, const CallSite& site) const {
  group_->job().diagnostics.hang_detector.last_calls().note({kind.name(), site});
}

void Scheduler::run(const Request& request, bool may_use_gpu_link) const {
  const bool has_timeout = request.timeout.count() >= 0;
  if (has_timeout) group_->waiter().set_timeout(request.timeout);
  const auto restore = c10::make_scope_exit([&] {
    if (has_timeout) group_->waiter().set_timeout(timeout_);
  });
  request.calls(Collectives(*group_, order_, request.site, may_use_gpu_link));
}

OperationPtr Scheduler::start(Request request) {
  count_calling_thread();
  const bool is_nested = completing == this;
  std::unique_lock turn(turn_, std::defer_lock);
  if (!is_nested) {
    turn.lock();
    require_open("a collective", request.site);
  }
  auto operation = c10::make_intrusive<Operation>(group_->rank(), request.kind, request.site,
                                                  request.inputs, request.outputs);
  Tensors tensors = request.outputs;
  tensors.insert(tensors.end(), request.inputs.begin(), request.inputs.end());
  const at::Device device = device_of(tensors);
  leave_unused_gpu(device);
  warn_of_other_gpu(device, request.site);
  const bool is_async = request.is_async;

  // Another group's callback has no place of its own among the queue's launches.
  const bool may_use_gpu_link = is_nested || !detail::is_background_thread;
  if (is_nested || (!is_async && may_use_gpu_link)) {
    group_->worker().drain();
    const std::exception_ptr error = failure_of([&] { run(request, may_use_gpu_link); });
    operation->complete(error);
    if (error && !is_async) std::rethrow_exception(error);
    return operation;
  }
  note_call(request.kind, request.site);
  auto task = [this, operation, may_use_gpu_link, request = std::move(request)]() mutable {
    const auto restore =
        c10::make_scope_exit([before = std::exchange(completing, this)] { completing = before; });
    // The request goes first, so that the program's wait leaves it the only owner of its tensors.
    const std::exception_ptr error =
        failure_of([&] { run(std::exchange(request, {}), may_use_gpu_link); });
    std::exchange(operation, {})->complete(error);
    return Tensors();
  };
  operation->task = group_->queue().submit(group_->worker(), device,
                                           may_use_gpu_link && group_->may_use_gpu_link(device),
                                           tensors, std::move(task));
  turn.unlock();
  if (is_async) {
    profile_wait_after_backward(operation);
  } else {
    operation->wait(kNoTimeout);
  }
  return operation;
}

OperationPtr Scheduler::transfer(Operation::Kind kind, const CallSite& site, const Tensors& tensors,
                                 std::optional<int> peer, int tag) {
  if (tensors.size() != 1) {
    detail::throw_locally(
        detail::CollectiveCall{"a send or a receive", site}.describe(),
        "expected one tensor, got a list of another length. Make a call for each.");
  }
  count_calling_thread();
  const std::shared_lock lifetime(lifetime_);
  require_open("a send or a receive", site);
  note_call(kind, site);
  leave_unused_gpu(device_of(tensors));
  auto operation = c10::make_intrusive<Operation>(group_->rank(), kind, site, tensors, tensors);
  if (kind.type == c10d::OpType::SEND) {
    messages_->send(operation, tensors.front(), peer.value(), tag, site);
  } else {
    messages_->recv(operation, tensors.front(), peer, tag, site);
  }
  return operation;
}

void Scheduler::close(bool finishes) {
  if (const std::scoped_lock lifetime(lifetime_); !is_open_.exchange(false)) return;
  // The cancellation comes first, since a blocking call on another thread holds `turn_`.
  if (!finishes) group_->waiter().close();
  const std::scoped_lock turn(turn_);
  group_->worker().drain();
  messages_->close(finishes);
  messages_.reset();
  group_->close();
  group_.reset();
  world_.reset();
}

}  // namespace lockstep::python
