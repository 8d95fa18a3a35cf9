#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <lockstep/error.h>

#include "comm/src/bootstrap/bootstrap.h"

// What ranks tell each other when a wait lasts long, and what follows from it. Ranks are world
// ranks.

namespace lockstep::detail {

struct Wait {
  GroupId group = 0;
  /// "barrier at train.cpp:42".
  std::string call{};
  /// Whether it lasts until every rank of the group has entered the same check, as opposed to a
  /// wait for data.
  bool is_check = false;
  /// Whether the rank can enter no other check until this one ends.
  bool blocks_rank = false;
  /// Whether the rank's program has ended.
  bool is_final = false;
  bool is_overdue = false;
  double seconds = 0;
  /// In a send or a receive, the other rank, which may not know of the group yet; else -1.
  int peer = -1;
};

/// What a waiting rank reports of itself.
struct RankReport {
  /// How many checks it has entered in each of its groups.
  std::map<GroupId, std::uint64_t> checks{};
  std::vector<Wait> waits{};
};

using RankReports = std::map<int, RankReport>;

/// The reports, cut down to the waits that can never end. This is a proof, not a guess, and it
/// holds even if the reports are from different moments: for the first of these waits to end, a
/// rank would have had to leave another of them before.
RankReports deadlocked(const RankReports& all);

/// A line for each call that ranks wait in.
std::string describe_waits(const RankReports& waiting, const RankReports& all);

/// The error for `stuck`, the deadlocked part of `all`.
Error::Details explain_deadlock(const RankReports& stuck, const RankReports& all);

}  // namespace lockstep::detail
