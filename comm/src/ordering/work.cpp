#include "comm/src/ordering/work.h"

#include <mutex>

#include <ATen/Parallel.h>

#include "comm/internal/errors.h"
#include "comm/src/diagnostics/timeline.h"

namespace lockstep::detail {
namespace {

/// One for all work, so that `runnable_threads` is exact: a thread counts from the moment that it
/// has a reason to run.
std::mutex work_mutex;

}  // namespace

struct Work::State {
  void run(const Task& task) {
    try {
      result = task();
    } catch (...) {
      error = std::current_exception();
    }
  }

  /// Needs `work_mutex`.
  void end() {
    runnable_threads += waiting_threads;
    is_done = true;
    ended.notify_all();
  }

  Result result;
  std::exception_ptr error;
  std::atomic<bool> is_done = false;
  std::condition_variable ended;
  int waiting_threads = 0;
  OwnerProcess process;
};

Work::Work(const Task& task) : state_(std::make_shared<State>()) {
  state_->run(task);
  state_->is_done = true;
}

Work Work::unfinished() {
  Work work;
  work.state_ = std::make_shared<State>();
  return work;
}

void Work::finish(const Task& task) const {
  state_->run(task);
  const std::scoped_lock lock(work_mutex);
  state_->end();
}

bool Work::is_ready() const {
  return !state_ || (state_->is_done && (!state_->result.end || state_->result.end->query()));
}

bool Work::has_ended_on_host() const {
  return !state_ || state_->is_done;
}

bool Work::has_failed() const {
  return state_ && state_->is_done && state_->error;
}

void Work::wait_on_host(Duration limit) const {
  constexpr Duration kInterruptInterval = std::chrono::milliseconds(50);
  if (has_ended_on_host()) return;
  const Span span(Span::blocked, "wait");
  for (; limit > Duration::zero() && !has_ended_on_host() && state_->process.is_this_one();
       limit -= kInterruptInterval) {
    std::unique_lock lock(work_mutex);
    if (state_->is_done) return;
    ++state_->waiting_threads;
    --runnable_threads;
    if (state_->ended.wait_for(lock, std::min(limit, kInterruptInterval),
                               [this] { return state_->is_done.load(); }))
      return;
    --state_->waiting_threads;
    ++runnable_threads;
    lock.unlock();
    check_for_interrupt();
  }
}

std::vector<at::Tensor> Work::wait() const {
  if (!state_) return {};
  wait_on_host();
  if (!state_->is_done)
    throw_locally("wait", "a forked child cannot wait for the work of its parent.");
  const auto& [tensors, end, check_device] = state_->result;
  if (state_->error) std::rethrow_exception(state_->error);
  if (check_device) check_device();
  if (end) {
    const c10::Stream stream = current_stream(end->device());
    const Span span(Span::blocked, "wait");
    end->block(stream);
    if (loan) loan->end();
    for (const at::Tensor& tensor : tensors) record_stream(tensor, stream);
  }
  return tensors;
}

Work Worker::submit(Work::Task task) {
  // A forked child has no such thread. The task's first call refuses it.
  if (!process_.is_this_one()) return Work(task);
  newest_ = Work::unfinished();
  if (!thread_.joinable())
    thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
  const std::scoped_lock lock(work_mutex);
  if (queue_.empty()) ++runnable_threads;
  queue_.emplace_back(std::move(task), newest_);
  wake_.notify_one();
  return newest_;
}

void Worker::serve(const std::stop_token& stop) {
  is_background_thread = true;
  at::init_num_threads();
  std::unique_lock lock(work_mutex);
  while (wake_.wait(lock, stop, [this] { return !queue_.empty(); })) {
    auto& [task, work] = queue_.front();
    lock.unlock();
    work.state_->run(std::exchange(task, nullptr));
    lock.lock();
    work.state_->end();
    if (queue_.size() == 1) --runnable_threads;
    queue_.pop_front();
  }
}

}  // namespace lockstep::detail
