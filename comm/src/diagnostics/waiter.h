#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "comm/internal/collective_call.h"
#include "comm/internal/owner_process.h"
#include "comm/src/diagnostics/hang_detector.h"

namespace lockstep::detail {

/// How a rank waits for others.
struct TimeoutPolicy {
  std::chrono::milliseconds timeout{};
  /// The limit of the `LongWait` that is in force, or zero.
  std::atomic<std::chrono::milliseconds> declared{};
  /// False where ranks outnumber cores: spinning there keeps the awaited rank from running.
  bool may_spin = false;

  /// How to get more time, for the message of a timeout.
  std::string_view remedy = "a LongWait, the World's `timeout` or `lockstep run --timeout`";

  /// For a group with a timeout of its `own`, or without.
  [[nodiscard]] std::chrono::milliseconds limit(
      std::optional<std::chrono::milliseconds> own = {}) const {
    return std::max(own.value_or(timeout), declared.load());
  }
  /// When a wait earns a warning.
  [[nodiscard]] std::chrono::milliseconds overdue() const {
    return std::max(std::min<std::chrono::milliseconds>(std::chrono::seconds(30), timeout / 2),
                    declared.load());
  }
};

/// Why this rank's device back ends cannot be used any more. They fail together, since a stream
/// that waits for one of them holds up the others.
class DeviceFailure {
 public:
  /// Keeps the first, which is the cause of any others. `reason` includes the remedy.
  void set(std::string reason) {
    const std::scoped_lock lock(mutex_);
    if (!has_occurred_) reason_ = std::move(reason);
    has_occurred_ = true;
  }

  [[nodiscard]] bool has_occurred() const { return has_occurred_; }
  /// Only once it has occurred.
  [[nodiscard]] const std::string& reason() const { return reason_; }

  /// Notes that the program is being thrown an error, which counts once the failure has occurred.
  /// Until then it would take whatever cancelled work leaves in a tensor for a result.
  void note_thrown() {
    if (!is_background_thread) was_thrown_ = has_occurred();
  }
  [[nodiscard]] bool was_thrown() const { return was_thrown_; }

 private:
  std::mutex mutex_;
  std::string reason_;
  std::atomic<bool> has_occurred_ = false;
  std::atomic<bool> was_thrown_ = false;
};

/// What the waits of all a job's groups share.
struct Diagnostics {
  /// Collective. `machine` is this machine's part of `ranks`.
  Diagnostics(const Bootstrap& ranks, const Bootstrap& machine) : hang_detector(ranks, machine) {}

  TimeoutPolicy timeouts;
  HangDetector hang_detector;
  DeviceFailure device_failure;
  OwnerProcess process;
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

  /// Lists the group's ranks that have not arrived, where a back end can tell.
  using Absent = std::function<std::vector<int>()>;

  /// The arguments must outlive it.
  Waiter(Diagnostics& job, const Bootstrap& ranks)
      : job_(job), ranks_(ranks), counter_(job.hang_detector.add_group(ranks.id())) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() { job_.hang_detector.remove_group(counter_); }

  /// Notes the call that later waits belong to. Throws if the group is broken.
  void enter(const CollectiveCall& call);

  /// Notes that this rank is about to post a check header.
  void count_check() {
    counter_.checks.store(counter_.checks.load(std::memory_order_relaxed) + 1,
                          std::memory_order_release);
  }

  /// Returns once `ready()` holds. At the deadline, or once it is certain that the wait can never
  /// end, it breaks the group and throws. The wait at the end of a job has no deadline, since one
  /// rank may have a long way to go yet, saving a model for instance.
  void wait(For what, const std::function<bool()>& ready, const Absent& absent = {});

  /// Makes the group refuse every later call, and throws a `CommunicationError`.
  [[noreturn]] void break_group(Error::Details details);
  /// The same, where the GPUs' link has failed on some rank, and so fails here too.
  [[noreturn]] void break_device(Error::Details details);
  /// As `break_group`, in this rank's present call.
  [[noreturn]] void fail(Error::Kind kind, std::string cause);

  /// For the two ranks of a send: names the other, by its world rank.
  void set_peer(int rank) { peer_ = rank; }

  /// A timeout in place of the job's, or none.
  void set_timeout(std::optional<std::chrono::milliseconds> timeout) { timeout_ = timeout; }
  [[nodiscard]] std::optional<std::chrono::milliseconds> timeout() const { return timeout_; }

  /// For work that the program need not wait for: until `is_awaited()`, its time does not run.
  void time_from(std::function<bool()> is_awaited) { is_awaited_ = std::move(is_awaited); }
  /// From any thread. Lengthens the timeout, for a program that waits with a longer one.
  void allow(std::chrono::milliseconds timeout) { allowed_ = timeout; }

  /// Makes waits on other threads throw, and the group refuse later calls.
  void close() { closed_ = true; }

  [[nodiscard]] std::uint64_t checks() const { return counter_.checks; }
  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] bool closed() const { return closed_; }
  /// Why the group is broken, if it is.
  [[nodiscard]] const std::optional<Error::Details>& failure() const { return failure_; }

 private:
  [[nodiscard]] std::chrono::milliseconds limit() const {
    return std::max(job_.timeouts.limit(timeout_), allowed_.load());
  }
  [[noreturn]] void time_out(const Absent& absent, const std::string& overview);

  Diagnostics& job_;
  const Bootstrap& ranks_;
  HangDetector::CheckCounter& counter_;
  int peer_ = -1;
  std::optional<std::chrono::milliseconds> timeout_;
  std::atomic<std::chrono::milliseconds> allowed_{};
  std::function<bool()> is_awaited_;
  Call call_;
  Call previous_call_;
  std::optional<Error::Details> failure_;
  std::atomic<bool> closed_ = false;
};

}  // namespace lockstep::detail
