#pragma once

#include <string_view>
#include <vector>

#include <lockstep/profile.h>

// From each rank's times to a verdict. The launcher uses it too, so it needs no LibTorch.

namespace lockstep::detail {

/// Names the folder in which each rank leaves `RANK.json` at its exit, with its "times" and its
/// trace "events".
inline constexpr const char* kProfileVariable = "LOCKSTEP_PROFILE";

/// What one rank has measured in one step. All are doubles, so that it can travel as a tensor.
struct StepTimes {
  /// Counted from 0.
  double number = 0;
  double seconds = 0;
  /// Four disjoint parts of those. In the last, it may have waited for data or for a rank.
  double loading = 0;
  double fetching = 0;
  double waiting = 0;
  double blocked = 0;
  /// The time and the size of its transfers, hidden or not.
  double transferring = 0;
  double bytes = 0;
  /// Of its own passes; 0 if the host does not know it.
  double weight = 0;
  /// The most rows that were multiplied by an offloaded weight; 0 if that is unknown.
  double tokens = 0;

  [[nodiscard]] double busy() const { return seconds - waiting - blocked; }
};

/// The whole run, and then its newest steps but the first, which includes the start.
using RankTimes = std::vector<StepTimes>;

Profile summarize(const std::vector<RankTimes>& ranks);

std::string_view name_of(Bottleneck bottleneck);

}  // namespace lockstep::detail
