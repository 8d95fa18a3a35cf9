#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>

#include "comm/src/util/collective_call.h"

namespace lockstep::detail {

class GroupImpl;

/// Stands in for a rank that has no data for some collective calls.
struct Handler {
  /// False once what it serves is gone.
  std::function<bool()> is_alive;
  /// Makes the call that a cue announced. A rank that `has_failed` is only seeing the step out.
  std::function<void(std::uint32_t argument, bool has_failed)> join;
};
using Handlers = std::unordered_map<std::uint32_t, Handler>;

/// The `CheckHeader::join_tag` that makes followers run the handler `id` with `argument`.
constexpr std::uint64_t join_tag_for(std::uint32_t id, std::uint32_t argument) {
  return std::uint64_t{id} << 32 | argument;
}

/// Lets followers join the calls of `group` that name `id`, which is not 0. Every rank of the
/// group must register it.
void add_handler(GroupImpl& group, std::uint32_t id, Handler handler);

/// Joins whatever the other ranks call, in `group` and in the groups within it, until all the ranks
/// of `group` are following. `self` describes this wait, should a call have no handler.
///
/// An error in `group` is thrown, as it is on all its ranks. One in a smaller group is known to
/// that group alone, so it becomes the problem of `self`, for the caller to pass on.
///
/// `when_clear` runs as soon as this rank has no more calls to join, which may be before the end.
void join_until_done(GroupImpl& group, CollectiveCall& self,
                     std::function<void()> when_clear = nullptr);

/// How many groups `join_until_done` would run handlers for.
int count_joinable(GroupImpl& group);

}  // namespace lockstep::detail
