#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

/// Collective. Rank 0's `text`.
std::string broadcast_text(Communicator& group, const Signature& call, const std::string& text);

struct Statement {
  /// In the world.
  int rank;
  std::string text;
};

/// Collective. The `text` of the first rank that has one, of any length.
std::optional<Statement> first_statement(Communicator& group, Signature call,
                                         const std::string& text);

/// Collective. Whether all ranks have the same `hash`, by 31 of its bits. It needs only a ballot:
/// `add_hash` before the check, and `has_one_hash` on its outcome.
bool have_same_hash(Communicator& group, Signature call, std::uint64_t hash);
void add_hash(Ballot& ballot, std::uint64_t hash);
bool has_one_hash(const Ballot& outcome, int ranks);

/// Collective. Throws on every rank unless all hold the same `facts`, one line each, as rank 0. The
/// message quotes the first that differs from both sides, followed by `remedy`.
void require_same(Communicator& group, Signature call, const std::vector<std::string>& facts,
                  std::string_view remedy);

}  // namespace lockstep::detail
