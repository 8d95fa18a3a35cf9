#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// One rank's mean step, in seconds. The times add up to the whole step.
struct RankProfile {
  /// All that is none of the other times.
  double compute = 0;
  /// Waiting for the next batch of a data loader.
  double loading = 0;
  /// Waiting for other ranks to arrive.
  double waiting = 0;
  /// Communication that compute did not hide.
  double communication = 0;
  /// The fraction of the steps in which the other ranks waited for this one.
  double arrives_last = 0;
  /// Waiting for offloaded weights to reach the GPU.
  double fetching = 0;
};

enum class Bottleneck {
  none,
  slow_rank,
  loader,
  link,
  /// Ranks wait for each other, but not for the same one.
  uneven_steps,
  /// Copies of offloaded weights.
  weights
};

/// Where a job's time goes. On a GPU these are the GPU's times, so a wait of the host counts only
/// as far as the GPU runs out of work. See docs/profile.md.
struct Profile {
  /// How many steps the means are over. With 0, the whole run so far counts as one step.
  std::int64_t steps = 0;
  double step_seconds = 0;
  std::vector<RankProfile> ranks;
  /// The sizes of the collectives, divided by their time; 0 if there were none.
  double bytes_per_second = 0;
  /// Unset if none stands out.
  std::optional<int> slowest_rank;
  Bottleneck bottleneck = Bottleneck::none;
  /// A sentence or two that name the bottleneck and its remedy.
  std::string advice;
  /// All of this, as `lockstep run --profile` prints it.
  std::string table;
};

}  // namespace lockstep
