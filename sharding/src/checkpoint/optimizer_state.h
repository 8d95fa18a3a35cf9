#pragma once

#include <lockstep/checkpoints.h>

#include "sharding/src/checkpoint/rank_files.h"

// An optimizer's options and state in a checkpoint. `number` is its place in the user's list.

namespace lockstep::detail {

/// Reads what this rank needs. Throws if another optimizer was saved. One that lacks only the last
/// of the saved parameter groups gets them.
Commit stage_optimizer_state(RankFiles& files, const Manifest& manifest, std::size_t number,
                             torch::optim::Optimizer& optimizer, const ModelView& model,
                             const CheckedGroup& group);

}  // namespace lockstep::detail
