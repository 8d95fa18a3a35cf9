#include "comm/src/diagnostics/wait_graph.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

bool has_finished(const RankReport& report) {
  return std::ranges::any_of(report.waits, &Wait::is_final);
}

/// Whether a rank with these deadlocked waits will never enter another check of `group`.
bool never_comes(const RankReport& stuck, GroupId group) {
  return std::ranges::any_of(stuck.waits, [&](const Wait& wait) {
    // In the group where it waits it may be about to be let through.
    return wait.blocks_rank && wait.group != group;
  });
}

/// The ranks that are known to be absent from `wait`, which is one of `report`.
std::vector<int> absent_from(const Wait& wait, const RankReport& report, const RankReports& all) {
  std::vector<int> absent;
  if (!wait.is_check) return absent;
  const std::uint64_t check = report.checks.at(wait.group);
  for (const auto& [rank, other] : all) {
    const auto entered = other.checks.find(wait.group);
    if (entered != other.checks.end() ? entered->second < check : rank == wait.peer)
      absent.push_back(rank);
  }
  return absent;
}

/// The ranks that wait in one call of one group.
struct WaitingRanks {
  std::vector<int> ranks;
  std::vector<int> absent;
  const Wait* wait = nullptr;
};

std::vector<WaitingRanks> group_by_call(const RankReports& waiting, const RankReports& all) {
  std::vector<WaitingRanks> calls;
  for (const auto& [rank, report] : waiting) {
    for (const Wait& wait : report.waits) {
      auto waiting_ranks = std::ranges::find_if(calls, [&](const WaitingRanks& known) {
        return known.wait->group == wait.group && known.wait->call == wait.call;
      });
      if (waiting_ranks == calls.end()) {
        waiting_ranks = calls.insert(waiting_ranks, {{}, absent_from(wait, report, all), &wait});
      }
      waiting_ranks->ranks.push_back(rank);
    }
  }
  return calls;
}

}  // namespace

RankReports deadlocked(const RankReports& all) {
  // Start from every wait, and strike out those that no remaining one holds up.
  RankReports stuck = all;
  for (bool changed = true; changed;) {
    std::map<std::pair<GroupId, std::uint64_t>, bool> held_up;
    const RankReports before = stuck;
    changed = false;
    for (auto& entry : stuck) {
      RankReport& report = entry.second;
      changed |= 0 < std::erase_if(report.waits, [&](const Wait& wait) {
                   if (!wait.is_check) return true;
                   const auto [known, is_new] =
                       held_up.try_emplace({wait.group, report.checks.at(wait.group)});
                   if (is_new) {
                     known->second =
                         std::ranges::any_of(absent_from(wait, report, all), [&](int rank) {
                           // A rank that has finished is gone for good, whether or not its own wait
                           // can end.
                           const RankReport& other =
                               has_finished(all.at(rank)) ? all.at(rank) : before.at(rank);
                           return never_comes(other, wait.group);
                         });
                   }
                   return !known->second;
                 });
    }
  }
  std::erase_if(stuck, [](const auto& entry) { return entry.second.waits.empty(); });
  return stuck;
}

std::string describe_waits(const RankReports& waiting, const RankReports& all) {
  constexpr std::size_t kMostLines = 6;
  const std::vector<WaitingRanks> calls = group_by_call(waiting, all);
  std::string text;
  for (std::size_t i = 0; i < std::min(calls.size(), kMostLines); ++i) {
    const WaitingRanks& waiting_ranks = calls[i];
    const bool is_one = waiting_ranks.ranks.size() == 1;
    text += "  " + describe_ranks(waiting_ranks.ranks);
    if (waiting_ranks.wait->is_final) {
      text += is_one ? " has finished\n" : " have finished\n";
      continue;
    }
    text += fmt::format(
        " {} in {}{}\n", is_one ? "waits" : "wait", waiting_ranks.wait->call,
        waiting_ranks.absent.empty() ? "" : ", for " + describe_ranks(waiting_ranks.absent));
  }
  if (calls.size() > kMostLines) {
    text += fmt::format("  and {} more\n", calls.size() - kMostLines);
  }
  return text;
}

Error::Details explain_deadlock(const RankReports& stuck, const RankReports& all) {
  for (WaitingRanks& waiting_ranks : group_by_call(stuck, all)) {
    std::erase_if(waiting_ranks.absent, [&](int rank) { return !has_finished(all.at(rank)); });
    if (!waiting_ranks.absent.empty())
      return explain_early_exit(waiting_ranks.absent, waiting_ranks.ranks,
                                waiting_ranks.wait->call);
  }
  const bool has_transfer = std::ranges::any_of(
      group_by_call(stuck, all), [](const WaitingRanks& each) { return each.wait->peer >= 0; });
  if (has_transfer) {
    return {.kind = Error::Kind::deadlock,
            .cause = "ranks wait for each other:\n" + describe_waits(stuck, all) +
                     "A send waits for its recv, and a recv for its send. To exchange, start with "
                     "send_async or recv_async."};
  }
  return {.kind = Error::Kind::deadlock,
          .cause = "ranks wait for each other in different groups:\n" + describe_waits(stuck, all) +
                   "Ranks that share several groups must call them in the same order."};
}

}  // namespace lockstep::detail
