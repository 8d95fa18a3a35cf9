#pragma once

#include <shared_mutex>

#include <lockstep/world.h>

#include "python/src/c10d/collectives.h"
#include "python/src/c10d/messages.h"

namespace lockstep::python {

/// Makes `device` this thread's current GPU, if the process has never used the current one. A
/// thread that has chosen no GPU is on the first, where the events of PyTorch before 2.16 would
/// open a context. That takes some hundred megabytes from the rank whose GPU it is.
void leave_unused_gpu(at::Device device);

/// Note [The back end's order]
///
/// The scheduler runs the calls of one c10d group, from any threads, in the order in which they are
/// made. A blocking call runs on its caller's thread. An asynchronous call runs on the group's
/// worker thread, and so do the callbacks of its future. A call from such a callback is *nested*,
/// and runs at once, right after the call that it follows. NCCL's futures put it at the same place.
/// So the order does not depend on how far each rank's worker has come.
class Scheduler {
 public:
  struct Request {
    Operation::Kind kind;
    CallSite site;
    Tensors inputs;
    Tensors outputs;
    bool is_async;
    /// Replaces the group's timeout, unless it is negative.
    std::chrono::milliseconds timeout;
    std::function<void(const Collectives&)> calls;
  };

  /// Collective among `world_ranks`, in c10d's order. `timeout` replaces the job's timeout.
  Scheduler(std::shared_ptr<World> world, const std::string& name,
            const std::vector<int>& world_ranks, std::optional<std::chrono::milliseconds> timeout,
            CallSite site);

  /// A new owner of the job, which ends with its last owner. Null after `close`.
  [[nodiscard]] std::shared_ptr<World> job() const;
  [[nodiscard]] const std::vector<int>& world_ranks() const { return world_ranks_; }
  [[nodiscard]] at::Device device() const { return device_; }
  void set_timeout(std::chrono::milliseconds timeout);

  /// A blocking call throws its error.
  OperationPtr start(Request request);
  /// Posts a send or a receive. A receive without a `peer` takes any rank's message.
  OperationPtr transfer(Operation::Kind kind, const CallSite& site, const Tensors& tensors,
                        std::optional<int> peer, int tag);

  /// Lets the calls that are under way finish, or else cancels them. Later calls are refused.
  void close(bool finishes);

 private:
  void require_open(std::string_view operation, const CallSite& site) const;
  /// Records the call, which a report shows if this rank goes missing.
  void note_call(Operation::Kind kind, const CallSite& site) const;
  void run(const Request& request, bool may_use_gpu_link) const;
  void warn_of_other_gpu(at::Device device, const CallSite& site);

  std::shared_ptr<World> world_;
  at::Device device_;
  std::vector<int> world_ranks_;
  RankOrder order_;
  std::optional<std::chrono::milliseconds> timeout_;
  /// Held for a whole blocking call, and while an asynchronous one is queued.
  std::mutex turn_;
  /// Shared by the calls that need no turn, so that `close` frees nothing that they use.
  mutable std::shared_mutex lifetime_;
  std::atomic<bool> is_open_ = true;
  bool has_warned_ = false;
  std::shared_ptr<detail::GroupImpl> group_;
  std::shared_ptr<Messages> messages_;
};

}  // namespace lockstep::python
