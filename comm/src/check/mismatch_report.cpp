#include "comm/src/check/mismatch_report.h"

#include <algorithm>
#include <vector>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

constexpr std::size_t kMostSides = 4;

/// The ranks that made the same call, with the same error.
struct Side {
  const RankDiagnostic* diagnostic;
  std::vector<int> ranks;
};

std::vector<Side> sides_of(std::span<const RankDiagnostic> all, std::span<const int> members) {
  std::vector<Side> sides;
  for (std::size_t i = 0; i < all.size(); ++i) {
    const auto side = std::ranges::find_if(sides, [&](const Side& known) {
      return known.diagnostic->call == all[i].call && known.diagnostic->error == all[i].error;
    });
    if (side == sides.end()) {
      sides.push_back({&all[i], {members[i]}});
    } else {
      side->ranks.push_back(members[i]);
    }
  }
  return sides;
}

template <class Line>
std::string list(const std::vector<Side>& sides, Line line) {
  std::string text;
  for (std::size_t i = 0; i < std::min(sides.size(), kMostSides); ++i) text += line(sides[i]);
  if (sides.size() > kMostSides) text += fmt::format("  and {} more\n", sides.size() - kMostSides);
  return text;
}

}  // namespace

RankDiagnostic::RankDiagnostic(const CollectiveCall& own)
    : finished(own.header.has(CheckHeader::finished)) {
  own.describe().copy(call.data(), call.size() - 1);
  own.error.copy(error.data(), error.size() - 1);
  if (own.thrown) type_of(own.thrown).copy(type.data(), type.size() - 1);
}

Error::Details explain_mismatch(std::span<const RankDiagnostic> all, std::span<const int> members) {
  const std::vector<Side> sides = sides_of(all, members);
  const auto has_finished = [](const Side& side) { return side.diagnostic->finished; };
  const auto gone = std::ranges::find_if(sides, has_finished);
  const auto waiting = std::ranges::find_if_not(sides, has_finished);
  if (gone != sides.end() && waiting != sides.end()) {
    return explain_early_exit(gone->ranks, waiting->ranks, waiting->diagnostic->call.data());
  }
  const auto line = [](const Side& side) {
    return fmt::format("  {}: {}\n", describe_ranks(side.ranks), side.diagnostic->call.data());
  };
  return {
      .kind = Error::Kind::mismatch,
      .cause =
          "ranks made different calls:\n" + list(sides, line) +
          (sides.size() == 1 ? "These look alike, but are of different models or forward passes. A "
                               "forward that only some ranks run needs evaluation mode.\n"
                             : "") +
          "Every rank of a group must make the same calls in the same order, with the same shape, "
          "dtype and root."};
}

std::pair<std::string, Error::Details> explain_errors(std::span<const RankDiagnostic> all,
                                                      std::span<const int> members) {
  std::vector<Side> sides = sides_of(all, members);
  std::erase_if(sides, [](const Side& side) { return side.diagnostic->error.front() == '\0'; });
  std::string text = list(sides, [](const Side& side) {
    return fmt::format("lockstep: {}, in {}: {}\n", describe_ranks(side.ranks),
                       side.diagnostic->call.data(), side.diagnostic->error.data());
  });
  text.pop_back();
  const RankDiagnostic& first = *sides.front().diagnostic;
  return {text,
          {Error::Kind::failure, sides.front().ranks, first.call.data(), first.error.data(),
           first.type.data()}};
}

}  // namespace lockstep::detail
