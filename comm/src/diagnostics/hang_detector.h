#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>

#include "comm/src/diagnostics/last_call_table.h"
#include "comm/src/diagnostics/wait_graph.h"

namespace lockstep::detail {

/// Finds out what holds up a job. It costs nothing until a wait has lasted a good part of a second.
///
/// Then one of the waiting ranks asks all the others where they are, again and again. Only ranks
/// that are waiting too read their messages, so the ones that do not answer are the ones that are
/// missing. Each question carries what the last answers showed, so any rank can name the cause.
class HangDetector {
 public:
  using Clock = std::chrono::steady_clock;

  /// How many checks this rank has entered in one group.
  struct CheckCounter {
    GroupId group;
    std::atomic<std::uint64_t> checks = 0;
    bool is_removed = false;
  };

  /// A long wait, for as long as it lasts.
  class ActiveWait {
   public:
    /// `members` are the ranks of its group, and `previous_call` is the last call that they made.
    ActiveWait(HangDetector& detector, Wait wait, std::span<const int> members,
               std::string previous_call);
    ActiveWait(const ActiveWait&) = delete;
    ActiveWait& operator=(const ActiveWait&) = delete;
    ~ActiveWait();

    /// Answers and asks, and prints a warning when one is due. Returns why the wait can never end,
    /// once that has been proved.
    [[nodiscard]] std::optional<Error::Details> poll(Duration waited, bool is_overdue);

    /// Lines that say who waits where and who is missing, as far as is known.
    [[nodiscard]] std::string overview() const;

   private:
    friend class HangDetector;

    HangDetector& detector_;
    Wait wait_;
    std::span<const int> members_;
    std::string previous_call_;
    /// Whether a rank had ended at the last look, and when the next is due.
    bool has_seen_end_ = false;
    Duration next_look_ = std::chrono::seconds(1);
  };

  /// Collective. `machine` is this machine's part of `ranks`.
  HangDetector(const Bootstrap& ranks, const Bootstrap& machine);

  CheckCounter& add_group(GroupId group);
  /// The counter of a group that is gone still shows that this rank will not come to it.
  void remove_group(CheckCounter& counter);

  LastCallTable& last_calls() { return last_calls_; }

  /// As in torch.distributed, no rank waits for the others at its end, and one that has ended is
  /// missed only by its own groups.
  bool ranks_end_apart = false;

 private:
  struct Question;
  struct Answer;

  [[nodiscard]] RankReport own_report() const;
  void read_messages();
  void answer(int asker, const Question& question);
  void ask_if_due(const ActiveWait& asker, Duration waited);
  [[nodiscard]] std::vector<int> missing_for(const ActiveWait& asker) const;
  [[nodiscard]] std::string describe_missing(const ActiveWait& asker, std::vector<int> ranks) const;
  void warn_if_due();

  LastCallTable last_calls_;
  Bootstrap ranks_;

  /// Background threads wait too.
  std::mutex mutex_;
  std::list<CheckCounter> counters_;
  std::list<ActiveWait*> active_waits_;
  Clock::time_point next_read_;

  // What the rank that asks has found.
  std::string overview_;
  Error::Details deadlock_;
  /// The check in each group that `deadlock_` is about.
  std::set<std::pair<GroupId, std::uint64_t>> deadlocked_checks_;

  // For when this rank is the one that asks.
  Clock::time_point next_question_;
  bool is_asking_ = false;
  /// When each open question was asked, by rank.
  std::map<int, Clock::time_point> unanswered_;
  RankReports reports_;
  std::map<int, std::string> reported_calls_;
  double next_warning_seconds_ = 0;
};

}  // namespace lockstep::detail
