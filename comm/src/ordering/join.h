#pragma once

#include <memory>
#include <vector>

#include "comm/src/ordering/host_group.h"

namespace lockstep::detail {

/// Lets a rank without data join the calls that the others make, whichever those are. A call's
/// `JoinTag` names the handler that makes it on such a rank.
class JoinRegistry {
 public:
  /// For the calls of `group` that name `id`, which is not 0. Every rank of the group must add it.
  void add(const std::shared_ptr<HostGroup>& group, std::uint32_t id, JoinHandler handler);

  /// Joins whatever the other ranks call, in `group` and in the groups within it, until all the
  /// ranks of `group` are here. `self` describes this wait, should a call have no handler.
  ///
  /// An error in `group` is thrown, as it is on all its ranks. One in a smaller group is known to
  /// that group alone, so it becomes the error of `self`, for the caller to pass on.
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

  /// Those that have had a handler. They leave only in `prune`, since ranks have to agree on this
  /// list, and models need not be destroyed at the same moment on all of them.
  std::vector<std::shared_ptr<HostGroup>> groups_;
};

}  // namespace lockstep::detail
