#pragma once

#include <memory>
#include <vector>

#include "comm/src/ordering/host_group.h"

namespace lockstep::detail {

/// Note [Idle ranks]
///
/// A rank without data, an *idle* rank, does not know which collective calls the other ranks will
/// make. So it *listens*: it enters a check without naming a call, and learns the call from the
/// merged header. The header's `JoinTag` names a `JoinHandler`, which then *joins* the call, that
/// is, makes the call with data that adds nothing.
class JoinRegistry {
 public:
  /// See `CheckedGroup::add_join_handler`.
  void add(const std::shared_ptr<HostGroup>& group, std::uint32_t id, JoinHandler handler);

  /// Joins whatever the other ranks call, in `group` and in the groups within it, until all the
  /// ranks of `group` are here. `self` describes this wait, should a call have no handler.
  ///
  /// An error in `group` is thrown, as it is on all its ranks. An error in a smaller group is known
  /// to that group alone, so it becomes the error of `self`, for the caller to pass on.
  ///
  /// `when_clear` runs as soon as this rank has no more calls to join, which may be before the end.
  void join(HostGroup& group, CollectiveCall& self,
            std::function<void()> when_clear = nullptr) const;

  /// Collective. Lets go of the groups within `group` that have a handler on none of their ranks.
  void prune(HostGroup& group);

  /// How many groups `join` would run handlers for.
  [[nodiscard]] int count_within(const HostGroup& group) const;

 private:
  [[nodiscard]] std::vector<HostGroup*> within(const HostGroup& group) const;

  /// The groups that have had a handler. A group leaves only in `prune`, since the ranks have to
  /// agree on this list, and a handler's owner need not be destroyed at the same moment on all of
  /// them.
  std::vector<std::shared_ptr<HostGroup>> groups_;
};

}  // namespace lockstep::detail
