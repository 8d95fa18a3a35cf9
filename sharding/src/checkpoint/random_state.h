#pragma once

#include "sharding/src/checkpoint/rank_files.h"

// The states of a rank's default generators: the CPU's, and that of its GPU.

namespace lockstep::detail {

void add_random_states(RankContents& contents, at::Device device);

/// Collective. Whether the program has given all ranks one seed.
bool are_seeded_alike(CheckedGroup& group, const CollectiveCall& call);

/// A rank that is new gets rank 0's stream if the saved ranks shared one, and else one of its own.
/// Where one rank saved, `seeded_alike` decides.
Commit stage_random_states(RankFiles& files, const CheckedGroup& group, bool seeded_alike);

}  // namespace lockstep::detail
