#pragma once

#include <string>
#include <string_view>

namespace lockstep::detail {

/// What the environment says of the job that this process is a rank of.
struct LauncherInfo {
  enum class Kind {
    none,
    mpi,
    lockstep,
    torchrun,
    slurm,
    by_hand,  ///< torchrun's variables, without anything that vouches for the other ranks.
  };

  /// Throws if it announces several ranks, and no way to find them. Afterwards this process's
  /// children no longer take themselves for its rank.
  static LauncherInfo claim();

  /// Whether some launcher has started this process, as one of `size` or more.
  static bool was_started_by_launcher(int size);

  /// Whether anything in the environment speaks of other ranks.
  static bool announces_others();

  Kind kind = Kind::none;
  int rank = 0;
  int size = 1;
  /// This process descends from one that was a rank, or is a fork of one.
  bool is_child_of_rank = false;
};

/// What to do about `name=size` in a process that is alone.
std::string remedy_for_being_alone(std::string_view name, int size);

}  // namespace lockstep::detail
