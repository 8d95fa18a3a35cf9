#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <c10/core/Event.h>

namespace lockstep::detail {

class DeviceLink;

/// Marks the work that is queued on a device's current stream so far. Null for the host.
std::shared_ptr<c10::Event> mark_stream(c10::Device device);

/// A job's device links. They live until its end, because closing one communicates.
class LinkSet {
 public:
  DeviceLink* add(std::shared_ptr<DeviceLink> link);

  /// What went wrong on some link, with the remedy; empty if nothing has. Does not wait.
  [[nodiscard]] std::string failure() const;

  /// Queues what `link` does next behind the work of any other link. Kernels of two communicators
  /// that run at once can each hold the resources that the other waits for.
  void take_turn(const DeviceLink& link);

  /// Notes work that the current stream has not been ordered behind, and how to do so.
  void note_unfinished(const DeviceLink& link, std::function<void()> order_stream);

  /// Waits until the queued work has ended, or a link has failed.
  void settle(c10::Device device);

  /// Lets queued work finish if all ranks are closing `together`, and else cancels it.
  void close(bool together);

 private:
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<DeviceLink>> links_;
  /// Spares jobs without a link the lock.
  std::atomic<bool> has_links_ = false;
  const DeviceLink* busy_ = nullptr;
  std::function<void()> order_stream_;
};

}  // namespace lockstep::detail
