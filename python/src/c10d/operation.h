#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "comm/src/collectives/collectives.h"
#include "comm/src/collectives/point_to_point.h"
#include "comm/src/collectives/route.h"

namespace lockstep::python {

using Tensors = std::vector<at::Tensor>;

/// The first GPU among `tensors`, or else the CPU.
at::Device device_of(const Tensors& tensors);

/// Runs `work`, and returns what it throws.
std::exception_ptr failure_of(const std::function<void()>& work);

/// One call on the back end, as c10d sees it.
class Operation final : public c10d::Work {
 public:
  struct Kind {
    c10d::OpType type;
    /// Its name in `torch.profiler`.
    const char* title;

    [[nodiscard]] std::string_view name() const { return std::strchr(title, ':') + 1; }
  };

  /// `inputs` are only for the profiler.
  Operation(int rank, Kind kind, CallSite site, const Tensors& inputs, Tensors outputs);

  /// An operation that ends with the last of `parts`, and has the first of their errors.
  static c10::intrusive_ptr<Operation> all_of(
      int rank, CallSite site, const std::vector<c10::intrusive_ptr<Operation>>& parts);

  /// Ends the operation, whose GPU work is on the current stream. Runs the future's callbacks.
  void complete(const std::exception_ptr& error);

  bool wait(std::chrono::milliseconds timeout) override;
  void blockCurrentStream() override { wait(kNoTimeout); }
  void synchronize() override { wait(kNoTimeout); }
  bool isCompleted() override { return end_.is_ready(); }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    has_lent_future_ = true;
    return future_;
  }
  int sourceRank() const override { return source; }

  /// For a receive: the rank that has sent the message, and how long a wait may last by default.
  int source = -1;
  std::chrono::milliseconds default_timeout = kNoTimeout;
  /// Starts the deadline of a send or a receive, with the timeout of the first wait.
  std::function<void(std::chrono::milliseconds timeout)> on_wait;
  /// The worker's task that completes the operation, if any. It is set before the program gets this
  /// object.
  detail::Work task;

 private:
  std::string_view name_;
  CallSite site_;
  Tensors outputs_;
  at::Device device_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::atomic<bool> has_lent_future_ = false;
  detail::Work end_ = detail::Work::unfinished();
};

using OperationPtr = c10::intrusive_ptr<Operation>;

}  // namespace lockstep::python
