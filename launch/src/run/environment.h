#pragma once

#include <vector>

#include "comm/internal/launcher/inventory.h"
#include "comm/internal/launcher/link_mode.h"
#include "launch/src/run/protocol.h"

// What a rank's program starts with.

namespace lockstep::launch {

/// Where a rank is in its job.
struct RankInfo {
  int rank = 0;
  int node = 0;
  int local_rank = 0;
  int local_size = 1;
};

RankInfo rank_info_of(int rank, const Placement& placement);

/// Unsets the variables by which a `World` would take a launcher that has started this one for its
/// own.
void forget_outer_launcher();

/// Leaves the driver alone if the user has hidden all GPUs. It gets `timeout_seconds` to answer,
/// unless that is 0.
detail::Inventory inventory_for_job(double timeout_seconds);

/// This machine's link plan, less what the user has decided. A `World` would apply it itself, but
/// any other program that uses NCCL needs it done. Prints the plan's note, if `explains`.
detail::Settings link_variables(const detail::Inventory& inventory, int local_size,
                                bool is_one_node, bool explains);

/// A rank's run of `cores`; all of them where there are too few to share out.
std::vector<int> share_of(const std::vector<int>& cores, const RankInfo& info);

/// As `share_of`, but of the cores near the rank's GPU, if every rank can have some of those.
std::vector<int> cores_for(const std::vector<int>& cores, const RankInfo& info,
                           const detail::Inventory& inventory);

/// The cores that this process may use, with those of one socket, and of one physical core,
/// together.
std::vector<int> cores_in_order();

/// How many threads a rank should compute with, with `share` of its machine's `cores`.
int threads_for(const std::vector<int>& cores, const std::vector<int>& share, const RankInfo& info);

/// Gives this process all of the above.
void prepare_rank(const LaunchSpec& spec, const RankInfo& info);

}  // namespace lockstep::launch
