#pragma once

#include <unordered_map>

#include "comm/internal/group.h"
#include "comm/src/check/collective_checker.h"
#include "comm/src/ordering/work.h"

namespace lockstep::detail {

inline constexpr std::uint32_t kBuiltInHandler = UINT32_MAX;

/// The part of a group that needs no GPU: checked calls on the host, in the program's order.
class HostGroup : public CheckedGroup {
 public:
  /// Collective. `job` must outlive the group.
  HostGroup(Bootstrap ranks, Diagnostics& job, const HostNetwork& network)
      : ranks_(std::move(ranks)),
        device_failure_(job.device_failure),
        waiter_(job, ranks_),
        host_(network.connect(ranks_, waiter_)),
        checker_(host_, waiter_, ranks_.members()) {}

  [[nodiscard]] int rank() const final { return ranks_.rank(); }
  [[nodiscard]] int size() const final { return ranks_.size(); }
  [[nodiscard]] const std::vector<int>& members() const final { return ranks_.members(); }
  [[nodiscard]] const Bootstrap& bootstrap() const { return ranks_; }

  /// Waits for earlier asynchronous calls, and refuses `call` if the group is broken or closed.
  void enter(const CollectiveCall& call) {
    worker_.drain();
    waiter_.enter(call);
  }

  CheckHeader check(CollectiveCall& call, std::span<const std::byte> payload = {}) final {
    enter(call);
    if (device_failure_.has_occurred()) {
      call.error = device_failure_.reason();
      call.header.set(CheckHeader::broken);
    }
    return checker_.check(call, payload);
  }

  [[nodiscard]] std::uint64_t checks_made() final { return waiter_.checks(); }
  [[nodiscard]] int checks_failed() final { return checker_.failures(); }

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
  /// Serves `kBuiltInHandler`. An idle rank may have to join such a call before it has made one.
  virtual void join_built_in(std::uint32_t argument, bool has_failed) = 0;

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
