#pragma once

#include <mutex>

#include "comm/src/backends/device_backend.h"
#include "comm/src/backends/run_detached.h"

namespace lockstep::detail {

/// A job's device back ends. NCCL's live until its end, because closing one communicates, and so a
/// later group of the same ranks takes over one that is unused.
class BackendSet {
 public:
  explicit BackendSet(c10::Device device) : device_(device) {}

  [[nodiscard]] c10::Device device() const { return device_; }

  /// Also destroys those that nothing needs any more, which may wait for the device.
  void add(std::shared_ptr<DeviceBackend> backend) {
    std::vector<std::shared_ptr<DeviceBackend>> unused;
    const std::scoped_lock lock(mutex_);
    for (auto& each : backends_) {
      if (each.use_count() == 1 && each->ends_alone()) unused.push_back(std::move(each));
    }
    std::erase(backends_, nullptr);
    backends_.push_back(std::move(backend));
  }

  /// The oldest of those among `members` that only its ranks together can end, or null.
  [[nodiscard]] std::shared_ptr<DeviceBackend> find_unused(const std::vector<int>& members) const {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(backends_, [&](const auto& each) {
      return each.use_count() == 1 && !each->ends_alone() && each->ranks().members() == members;
    });
    return found != backends_.end() ? *found : nullptr;
  }

  /// One that has failed, or null.
  [[nodiscard]] std::shared_ptr<DeviceBackend> failed() const {
    const auto backends = all();
    const auto found = std::ranges::find_if(backends, &DeviceBackend::has_failed);
    return found != backends.end() ? *found : nullptr;
  }

  /// Cancels the queued work.
  void abort() const {
    for (const auto& each : all()) each->warn_peers();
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
  [[nodiscard]] std::vector<std::shared_ptr<DeviceBackend>> all() const {
    const std::scoped_lock lock(mutex_);
    return backends_;
  }

  c10::Device device_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<DeviceBackend>> backends_;
};

}  // namespace lockstep::detail
