#pragma once

#include <mutex>

#include "comm/src/backends/c10d/c10d_backend.h"
#include "comm/src/backends/c10d/run_detached.h"

namespace lockstep::detail {

/// A job's NCCL back ends. They live until its end, because closing one communicates.
class BackendSet {
 public:
  explicit BackendSet(c10::Device device) : device_(device) {}

  [[nodiscard]] c10::Device device() const { return device_; }

  C10dBackend* add(std::shared_ptr<C10dBackend> backend) {
    const std::scoped_lock lock(mutex_);
    return backends_.emplace_back(std::move(backend)).get();
  }

  [[nodiscard]] bool has_failed() const {
    return std::ranges::any_of(all(), &C10dBackend::has_failed);
  }

  /// Cancels the queued work.
  void abort() const {
    // All at once, since one abort waits for the device, which another's kernel may hold up.
    std::vector<std::future<void>> aborts;
    for (const auto& each : all())
      aborts.push_back(run_detached(device_, [each] { each->close(/*together=*/false); }));
    const auto deadline = std::chrono::steady_clock::now() + kLongestAbort;
    for (const std::future<void>& each : aborts) each.wait_until(deadline);
  }

  /// Lets queued work finish if all ranks are closing `together`, and else cancels it.
  void close(bool together) const {
    if (!together) abort();
    for (const auto& each : all()) {
      each->close(together);
      each->release();
    }
  }

 private:
  [[nodiscard]] std::vector<std::shared_ptr<C10dBackend>> all() const {
    const std::scoped_lock lock(mutex_);
    return backends_;
  }

  c10::Device device_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<C10dBackend>> backends_;
};

}  // namespace lockstep::detail
