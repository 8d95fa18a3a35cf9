#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "comm/src/signature.h"

namespace lockstep::detail {

/// How a rank waits for others.
struct Patience {
  std::chrono::milliseconds timeout;
  /// False where ranks outnumber cores: spinning there keeps the awaited rank from running.
  bool may_spin;
};

/// Does all of a group's waiting: cheaply, under a deadline, and knowing which call it is for.
class Watch {
 public:
  /// Lists the group's ranks that have not arrived, where a transport can tell.
  using Absent = std::function<std::vector<int>()>;

  /// `members` are the group's world ranks, and must outlive the watch.
  Watch(Patience patience, std::span<const int> members, int rank)
      : patience_(patience), members_(members), rank_(rank) {}

  /// Notes the call that later waits belong to. Throws if the group is broken.
  void enter(const Signature& call);

  /// Returns once `ready()` holds. At the deadline it breaks the group, and throws.
  void wait(const std::function<bool()>& ready, const Absent& absent = {});

  /// Makes the group refuse every later call, and throws `message` as a `CommunicationError`.
  [[noreturn]] void break_group(std::string message);
  /// As `break_group`, with this rank and its call named before the reason.
  [[noreturn]] void fail(const std::string& reason);

  /// Makes waits on other threads throw, and the group refuse later calls.
  void close() { closed_ = true; }

  /// Lifts the deadline, for the wait at the end of a job.
  void wait_forever() { patience_.timeout = std::chrono::milliseconds::max(); }

  [[nodiscard]] const CallSite& site() const { return site_; }
  [[nodiscard]] bool broken() const { return !failure_.empty(); }

 private:
  [[nodiscard]] std::string describe_call() const;
  [[noreturn]] void time_out(const Absent& absent);

  Patience patience_;
  std::span<const int> members_;
  int rank_;
  std::string operation_ = "World";
  CallSite site_;
  std::string failure_;
  std::atomic<bool> closed_ = false;
};

}  // namespace lockstep::detail
