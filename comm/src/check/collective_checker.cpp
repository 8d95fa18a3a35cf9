#include "comm/src/check/collective_checker.h"

#include <algorithm>
#include <array>
#include <vector>

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

constexpr std::size_t kMostSides = 4;

/// A rank's side of a check that failed. Its size is fixed, so one exchange gathers them all.
struct RankDiagnostic {
  RankDiagnostic() = default;
  explicit RankDiagnostic(const CollectiveCall& own)
      : finished(own.header.has(CheckHeader::finished)) {
    own.describe().copy(call.data(), call.size() - 1);
    own.error.copy(error.data(), error.size() - 1);
    if (own.thrown) type_of(own.thrown).copy(type.data(), type.size() - 1);
  }

  std::array<char, 511> call{};
  std::array<char, 1536> error{};
  /// Of the exception that `error` describes.
  std::array<char, 128> type{};
  bool finished = false;
};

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

/// For ranks that made different calls. `members` are their world ranks.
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

/// The message for a call that failed on some ranks, and its parts.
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

}  // namespace

CheckHeader CollectiveChecker::check(const CollectiveCall& call,
                                     std::span<const std::byte> payload) {
  // An error can end a rank's listening in mid-round.
  if (listening_) finish_round(call);

  CheckHeader header = call.header;
  header.digest = call.digest();
  header.flags |= CheckHeader::calling;
  if (!call.error.empty()) header.flags |= CheckHeader::has_error;
  while (true) {
    post(header, payload);
    const CheckHeader outcome = finish_round(call);
    if (!outcome.has(CheckHeader::listening)) return outcome;
  }
}

void CollectiveChecker::post(const CheckHeader& header, std::span<const std::byte> payload) {
  waiter_.count_check();
  host_.control->post(header, payload);
}

void CollectiveChecker::listen() {
  if (!listening_) post({.flags = CheckHeader::listening}, {});
  listening_ = true;
}

std::optional<CheckHeader> CollectiveChecker::poll() {
  std::optional<CheckHeader> outcome = host_.control->poll();
  if (!outcome) return outcome;
  listening_ = false;
  outcome->set(CheckHeader::mismatch, outcome->shapes_conflict());
  return outcome;
}

CheckHeader CollectiveChecker::finish_round(const CollectiveCall& own) {
  std::optional<CheckHeader> outcome;
  waiter_.wait(
      Waiter::For::check, [&] { return (outcome = poll()).has_value(); },
      [this] { return host_.control->absent(); });
  throw_if_failed(*outcome, own);
  return *outcome;
}

void CollectiveChecker::throw_if_failed(const CheckHeader& outcome, const CollectiveCall& own) {
  if (!outcome.has(CheckHeader::mismatch | CheckHeader::has_error)) return;
  ++failures_;

  RankDiagnostic mine(own);
  std::vector<RankDiagnostic> all(members_.size());
  const auto as_bytes = [](std::span<RankDiagnostic> records) {
    return at::from_blob(records.data(), static_cast<std::int64_t>(records.size_bytes()),
                         at::kByte);
  };
  // Owning copies, since after a timeout MPI may touch its buffers later.
  const at::Tensor received = as_bytes(all).clone();
  host_.backend->all_gather(received, as_bytes({&mine, 1}).clone());
  as_bytes(all).copy_(received);

  if (!outcome.has(CheckHeader::has_error))
    throw_error<MismatchError>(explain_mismatch(all, members_));
  auto [message, details] = explain_errors(all, members_);
  details.original = own.thrown;
  if (outcome.has(CheckHeader::broken)) waiter_.break_device(std::move(details));
  throw Error(message, std::move(details));
}

}  // namespace lockstep::detail
