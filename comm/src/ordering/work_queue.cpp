#include "comm/src/ordering/work_queue.h"

#include <c10/core/StreamGuard.h>

#include "comm/internal/errors.h"
#include "comm/internal/graph_capture.h"
#include "comm/internal/tensors.h"
#include "comm/src/diagnostics/timeline.h"

namespace lockstep::detail {

c10::Stream WorkQueue::stream_of(at::Device device) {
  const std::scoped_lock lock(mutex_);
  if (!streams_.contains(device)) streams_.emplace(device, stream_from_pool(device));
  return streams_.at(device);
}

Work WorkQueue::newest() const {
  const std::scoped_lock lock(mutex_);
  return newest_;
}

void WorkQueue::wait_for_tasks() {
  std::unique_lock lock(mutex_);
  const Work last = std::exchange(newest_, {});
  lock.unlock();
  last.wait_on_host();
}

void WorkQueue::settle_loans() {
  // Only the program's thread knows that it is not capturing a graph, and so may query events.
  if (is_background_thread) return;
  std::unique_lock lock(mutex_);
  std::vector<Work> open = std::exchange(borrowers_, {});
  lock.unlock();
  std::erase_if(open, [](const Work& work) {
    if (!work.loan->is_open()) return true;
    if (!work.is_ready()) return false;
    // Work that has failed may have left something on its stream.
    if (!work.has_failed()) work.loan->release();
    return true;
  });
  lock.lock();
  borrowers_.insert(borrowers_.end(), open.begin(), open.end());
}

Work WorkQueue::submit(Worker& worker, at::Device device, bool may_use_gpu_link,
                       const std::vector<at::Tensor>& tensors, Task task) {
  if (device.is_cpu())
    return worker.submit([task = std::move(task)] { return Work::Result{task()}; });
  if (is_capturing(device)) throw_locally("an asynchronous call", problem_with_capture(device));
  const c10::Stream stream = stream_of(device);
  settle_loans();
  auto loan = std::make_shared<Loan>(tensors, stream);
  Work::Task on_stream = [=, this, task = std::move(task), inputs_ready = mark_stream(device),
                          earlier = may_use_gpu_link ? newest() : Work()] {
    earlier.wait_on_host();
    use_on_this_thread(device);
    const c10::StreamGuard guard(stream);
    inputs_ready->block(stream);
    Work::Result result{task(), mark_stream(device)};
    if (may_use_gpu_link) result.check_device = [this] { throw_if_failed({}); };
    return result;
  };
  // This thread starts the deferred work, so only this thread can give the task its place in it.
  Work work = may_use_gpu_link && deferred_ != nullptr ? Work(on_stream)
                                                       : worker.submit(std::move(on_stream));
  const std::scoped_lock lock(mutex_);
  if (may_use_gpu_link) newest_ = work;
  work.loan = std::move(loan);
  if (!is_background_thread) borrowers_.push_back(work);
  return work;
}

void WorkQueue::prepare(CheckHeader& header) {
  if (is_background_thread) return;
  wait_for_tasks();
  header.deferred_started = deferred().count_started();
}

Work WorkQueue::launch(const DeviceBackend& backend, const Waiter::Call& call, std::int64_t bytes,
                       const std::function<void()>& enqueue,
                       const std::vector<at::Tensor>& tensors) {
  throw_if_failed(call);
  settle_loans();
  const c10::Stream stream = stream_of(backends_->device());
  std::shared_ptr<c10::Event> end;
  try {
    end = watchdog_->track(backend, call, [&] {
      const c10::Stream caller = current_stream(stream.device());
      const c10::StreamGuard guard(stream);
      wait_for_stream(caller);
      const BelowAutograd below_autograd;
      const Span span(Span::transfer_on_device, call.operation, &call.site,
                      static_cast<double>(bytes));
      enqueue();
      return mark_stream(stream.device());
    });
  } catch (const std::exception& error) {
    job_.device_failure.set(backend.describe_failure(summary_of(error)));
  }
  Work work([&] { return Work::Result{{}, end, [this, call] { throw_if_failed(call); }}; });
  if (!tensors.empty()) work.loan = std::make_shared<Loan>(tensors, stream);
  throw_if_failed(call);
  return work;
}

void WorkQueue::throw_if_failed(const Waiter::Call& call) const {
  if (!job_.device_failure.has_occurred()) return;
  job_.device_failure.note_thrown();
  throw_error<CommunicationError>(
      {Error::Kind::backend, {process_rank}, call.describe(), job_.device_failure.reason()});
}

void WorkQueue::defer(DeferredWork* work) {
  if (work != nullptr) wait_for_tasks();
  deferred_ = work;
}

DeferredWork& WorkQueue::deferred() const {
  static DeferredWork& none = *new DeferredWork;
  return deferred_ != nullptr ? *deferred_ : none;
}

void WorkQueue::add(std::shared_ptr<DeviceBackend> backend, at::Device device) {
  if (!backends_) watchdog_.emplace(job_, backends_.emplace(device));
  backends_->add(std::move(backend));
}

void WorkQueue::synchronize() {
  wait_for_tasks();
  if (watchdog_) watchdog_->wait_until_idle();
}

void WorkQueue::close(bool together) {
  if (!watchdog_) return;
  // After `exit`, the calling thread's CUDA state in LibTorch has been destroyed already.
  std::jthread([&] {
    use_on_this_thread(backends_->device());
    watchdog_.reset();
    backends_->close(together);
  }).join();
  if (!together) job_.device_failure.set("the GPUs' link has been closed after an earlier error.");
}

}  // namespace lockstep::detail
