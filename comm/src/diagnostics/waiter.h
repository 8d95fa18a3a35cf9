#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "comm/src/diagnostics/device_failure.h"
#include "comm/src/diagnostics/hang_detector.h"
#include "comm/src/util/collective_call.h"

namespace lockstep::detail {

/// How a rank waits for others.
struct TimeoutPolicy {
  std::chrono::milliseconds timeout{};
  /// The limit of the `LongWait` that is in force, or zero.
  std::atomic<std::chrono::milliseconds> declared{};
  /// False where ranks outnumber cores: spinning there keeps the awaited rank from running.
  bool may_spin = false;

  [[nodiscard]] std::chrono::milliseconds limit() const {
    return std::max(timeout, declared.load());
  }
  /// When a wait earns a warning.
  [[nodiscard]] std::chrono::milliseconds overdue() const;
};

/// Does all of a group's waiting: cheaply, under a deadline, and knowing which call it is for.
class Waiter {
 public:
  enum class For {
    data,
    check,     ///< Every rank to enter the check that this one has.
    any_check  ///< The same, or a check of another group.
  };

  struct Call {
    std::string operation{};
    CallSite site;
    bool is_final = false;

    /// Empty for no call.
    [[nodiscard]] std::string describe() const;
  };

  /// Lists the group's ranks that have not arrived, where a transport can tell.
  using Absent = std::function<std::vector<int>()>;

  /// `members` are the group's world ranks. They and the references must outlive the watch.
  Waiter(const TimeoutPolicy& timeouts, HangDetector& detector, DeviceFailure& device_failure,
         GroupId group, std::span<const int> members, int rank);
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter();

  /// Notes the call that later waits belong to. Throws if the group is broken.
  void enter(const CollectiveCall& call);

  /// Notes that this rank is about to post a ballot.
  void count_check() {
    counter_.checks.store(counter_.checks.load(std::memory_order_relaxed) + 1,
                          std::memory_order_release);
  }

  /// Returns once `ready()` holds. At the deadline, or once it is certain that the wait can never
  /// end, it breaks the group and throws. The wait at the end of a job has no deadline, since one
  /// rank may have a long way to go yet, saving a model for instance.
  void wait(For what, const std::function<bool()>& ready, const Absent& absent = {});

  /// Makes the group refuse every later call, and throws `message` as a `CommunicationError`.
  [[noreturn]] void break_group(std::string message);
  /// As `break_group`, for a device link that has failed on some rank, and so fails here too.
  [[noreturn]] void break_links(std::string message);
  /// As `break_group`, with this rank and its call named before the reason.
  [[noreturn]] void fail(const std::string& reason);

  /// Makes waits on other threads throw, and the group refuse later calls.
  void close() { closed_ = true; }

  [[nodiscard]] std::uint64_t checks() const { return counter_.checks; }
  [[nodiscard]] GroupId group() const { return counter_.group; }
  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] bool broken() const { return !failure_.empty(); }

 private:
  void wait_long(For what, const std::function<bool()>& ready, const Absent& absent,
                 HangDetector::Clock::time_point start);
  [[noreturn]] void time_out(const Absent& absent, const std::string& overview);

  const TimeoutPolicy& timeouts_;
  HangDetector& detector_;
  DeviceFailure& device_failure_;
  HangDetector::CheckCounter& counter_;
  std::span<const int> members_;
  int rank_;
  Call call_;
  Call previous_call_;
  std::string failure_;
  std::atomic<bool> closed_ = false;
};

}  // namespace lockstep::detail
