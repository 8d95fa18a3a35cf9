#include "comm/src/ordering/worker.h"

#include <atomic>
#include <utility>

#include <ATen/Parallel.h>

namespace lockstep::detail {
namespace {

thread_local const Worker* serving = nullptr;
std::atomic<int> unfinished_tasks = 0;

}  // namespace

std::shared_future<void> Worker::submit(std::function<void()> task) {
  // A packaged task lives as long as its future, so let go of the captured tensors after the run.
  std::packaged_task<void()> packaged(
      [task = std::move(task)]() mutable { std::exchange(task, nullptr)(); });
  newest_ = packaged.get_future().share();
  ++unfinished_tasks;
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(packaged));
  }
  if (!thread_.joinable()) {
    thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
  }
  wake_.notify_one();
  return newest_;
}

void Worker::drain() {
  if (serving != this && newest_.valid()) std::exchange(newest_, {}).wait();
}

bool Worker::any_busy() {
  return unfinished_tasks > 0;
}

bool Worker::is_current_thread() {
  return serving != nullptr;
}

void Worker::serve(const std::stop_token& stop) {
  serving = this;
  at::init_num_threads();
  std::unique_lock lock(mutex_);
  while (wake_.wait(lock, stop, [this] { return !queue_.empty(); })) {
    std::packaged_task<void()> task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
    --unfinished_tasks;
    lock.lock();
  }
}

}  // namespace lockstep::detail
