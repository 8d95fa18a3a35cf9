#pragma once

#include <unordered_map>

#include "comm/src/check/collective_checker.h"
#include "comm/src/ordering/work.h"

namespace lockstep::detail {

/// Joins some collective calls on behalf of a rank that has no data for them. See join.h.
struct JoinHandler {
  /// False once what it serves is gone.
  std::function<bool()> is_alive;
  /// Makes the call that a tag announced. A rank that `has_failed` only finishes the step's calls.
  std::function<void(std::uint32_t argument, bool has_failed)> join;
};

inline constexpr std::uint32_t kBuiltInHandler = UINT32_MAX;

/// Some ranks, with what they need for checked calls, in order, on the host.
class HostGroup {
 public:
  /// Collective. `job` must outlive the group.
  HostGroup(Bootstrap ranks, Diagnostics& job, const HostNetwork& network)
      : ranks_(std::move(ranks)),
        device_failure_(job.device_failure),
        waiter_(job, ranks_),
        host_(network.connect(ranks_, waiter_)),
        checker_(host_, waiter_, ranks_.members()) {}

  [[nodiscard]] int rank() const { return ranks_.rank(); }
  [[nodiscard]] int size() const { return ranks_.size(); }
  [[nodiscard]] int world_rank() const { return ranks_.world_rank(); }
  [[nodiscard]] const std::vector<int>& members() const { return ranks_.members(); }
  [[nodiscard]] const Bootstrap& bootstrap() const { return ranks_; }

  /// Waits for earlier asynchronous calls, and refuses `call` if the group is broken or closed.
  void enter(const CollectiveCall& call) {
    worker_.drain();
    waiter_.enter(call);
  }

  /// Enters `call` and checks it across the group. Returns the merged header, or throws on every
  /// rank. `payload` travels with the check, within the control channel's capacity.
  CheckHeader check(CollectiveCall& call, std::span<const std::byte> payload = {}) {
    enter(call);
    if (device_failure_.has_occurred()) {
      call.error = device_failure_.reason();
      call.header.set(CheckHeader::broken);
    }
    return checker_.check(call, payload);
  }

  /// Collective. Takes the back ends of another network, once all ranks are in `call`.
  void reconnect(CollectiveCall& call, const HostNetwork& network) {
    // A rank that has given up has still posted its first check, and connecting has no deadline.
    check(call);
    check(call);
    host_ = network.connect(ranks_, waiter_);
  }

  /// Stops this group's background work, and makes it refuse later calls.
  void close() {
    waiter_.close();
    worker_.drain();
    handlers.clear();
  }

  [[nodiscard]] Backend& host() const { return *host_.backend; }
  [[nodiscard]] const ControlChannel& control() const { return *host_.control; }
  CollectiveChecker& checker() { return checker_; }
  Waiter& waiter() { return waiter_; }
  Worker& worker() { return worker_; }

  std::unordered_map<std::uint32_t, JoinHandler> handlers;
  /// For `kBuiltInHandler`, whose first call a rank has to join without having made any.
  JoinHandler built_in_handler;

 private:
  Bootstrap ranks_;
  const DeviceFailure& device_failure_;
  Waiter waiter_;
  HostBackends host_;
  CollectiveChecker checker_;
  /// Last, so that it stops before what its tasks use is destroyed.
  Worker worker_;
};

}  // namespace lockstep::detail
