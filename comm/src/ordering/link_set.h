#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "comm/src/ordering/watchdog.h"

namespace lockstep::detail {

/// A job's device links. They live until its end, because closing one communicates.
class LinkSet {
 public:
  /// `job` must outlive the set.
  explicit LinkSet(Job& job) : job_(job) {}

  C10dBackend* add(std::shared_ptr<C10dBackend> link);

  /// Runs `enqueue` on the links' stream, behind the current stream's work, and returns the event
  /// that follows it. All links share that stream: kernels of two communicators that run at once
  /// can each hold the resources that the other waits for.
  std::shared_ptr<c10::Event> launch(const C10dBackend& link, const Waiter::Call& call,
                                     const std::function<void()>& enqueue);

  /// Keeps a tensor's memory from being reused before the links' work so far has ended.
  void hold(const at::Tensor& tensor) const;

  /// Makes an error that a back end has met the job's device failure. Does not wait.
  void check_health() const;

  /// Waits until the queued work has ended, or has failed.
  void synchronize();

  /// Cancels the queued work.
  void abort() const;

  /// Lets queued work finish if all ranks are closing `together`, and else cancels it.
  void close(bool together);

 private:
  [[nodiscard]] std::vector<std::shared_ptr<C10dBackend>> all() const;

  Job& job_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<C10dBackend>> links_;
  /// There are these from the first link on.
  std::optional<c10::Stream> stream_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace lockstep::detail
