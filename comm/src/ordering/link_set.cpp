#include "comm/src/ordering/link_set.h"

#include <thread>
#include <utility>

#include <c10/core/StreamGuard.h>

#include "comm/src/backends/c10d/c10d_backend.h"
#include "comm/src/backends/c10d/run_detached.h"
#include "comm/src/collectives/job.h"

namespace lockstep::detail {

C10dBackend* LinkSet::add(std::shared_ptr<C10dBackend> link) {
  if (!watchdog_) {
    stream_ = c10::impl::VirtualGuardImpl(job_.device.type()).getStreamFromGlobalPool(job_.device);
    watchdog_.emplace(job_);
  }
  if (job_.register_exit_hook) job_.register_exit_hook();
  const std::scoped_lock lock(mutex_);
  return links_.emplace_back(std::move(link)).get();
}

std::vector<std::shared_ptr<C10dBackend>> LinkSet::all() const {
  const std::scoped_lock lock(mutex_);
  return links_;
}

std::shared_ptr<c10::Event> LinkSet::launch(const C10dBackend& link, const Waiter::Call& call,
                                            const std::function<void()>& enqueue) {
  return watchdog_->track(link, call, [&] {
    const c10::Stream caller = current_stream(job_.device);
    const c10::StreamGuard on_own_stream(*stream_);
    wait_for_stream(caller);
    enqueue();
    return mark_stream(job_.device);
  });
}

void LinkSet::hold(const at::Tensor& tensor) const {
  c10::impl::VirtualGuardImpl(stream_->device_type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), *stream_);
}

void LinkSet::check_health() const {
  for (const auto& link : all()) link->check_health();
}

void LinkSet::synchronize() {
  if (watchdog_) watchdog_->wait_until_idle();
  check_health();
}

void LinkSet::abort() const {
  // All at once, since one link's abort waits for the device, which another's kernel may hold up.
  std::vector<std::future<void>> aborts;
  for (const auto& link : all())
    aborts.push_back(run_detached(job_.device, [link] { link->close(/*together=*/false); }));
  const auto deadline = std::chrono::steady_clock::now() + kLongestAbort;
  for (const std::future<void>& each : aborts) each.wait_until(deadline);
}

void LinkSet::close(bool together) {
  if (!watchdog_) return;
  // After `exit`, the calling thread's CUDA state in LibTorch has been destroyed already.
  std::thread closer([&] {
    use_on_this_thread(job_.device);
    watchdog_.reset();
    if (!together) abort();
    for (const auto& link : all()) {
      link->close(together);
      link->release_backend();
    }
  });
  closer.join();
}

}  // namespace lockstep::detail
