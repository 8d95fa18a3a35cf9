// Which waits are hopeless, against a simulation that lets the ranks run on.

#include <set>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "comm/src/diagnostics/wait_graph.h"
#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

RC_GTEST_PROP(Deadlock, IsFoundExactlyWhereRanksCannotGoOn, ()) {
  const int size = draw(2, 6);
  const int groups = draw(1, 4);
  std::vector<std::set<int>> members(groups);
  // Each rank waits in one of its groups, or is busy and will come to all of them.
  std::map<int, int> waits_in;
  detail::RankReports reports;
  for (int rank = 0; rank < size; ++rank) {
    detail::RankReport report;
    for (int group = 0; group < groups; ++group) {
      if (draw(0, 2) == 0) continue;
      members[group].insert(rank);
      report.checks[group] = 7;
    }
    const int group = draw(0, groups - 1);
    if (!members[group].contains(rank)) continue;
    ++report.checks[group];
    report.waits = {{.group = detail::GroupId(group), .is_check = true, .blocks_rank = true}};
    waits_in[rank] = group;
    reports[rank] = report;
  }

  for (int round = 0; round < groups; ++round) {
    for (int group = 0; group < groups; ++group) {
      const bool all_come = std::ranges::all_of(members[group], [&](int rank) {
        return !waits_in.contains(rank) || waits_in[rank] == group;
      });
      if (all_come)
        std::erase_if(waits_in, [&](const auto& entry) { return entry.second == group; });
    }
  }
  std::map<int, int> found;
  for (const auto& [rank, report] : detail::deadlocked(reports)) {
    found[rank] = static_cast<int>(report.waits.at(0).group);
  }
  RC_ASSERT(found == waits_in);
}

}  // namespace
}  // namespace lockstep::testing
