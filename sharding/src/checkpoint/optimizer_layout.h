#pragma once

#include "sharding/src/checkpoint/optimizer_adapter.h"
#include "sharding/src/checkpoint/rank_files.h"

// Where an optimizer's state lies in the ranks' files, as docs/reference/formats.md specifies.
// `number` is its place in the user's list.

namespace lockstep::detail {

/// Collective. Adds what this rank saves: its share if the optimizer is sharded, and else all on
/// rank 0.
void add_optimizer_state(RankContents& contents, std::size_t number,
                         const OptimizerAdapter& adapter, CheckedGroup& group, CollectiveCall call);

/// By the name of a parameter. Master weights are among the tensors, as "master".
using SavedMoments = std::map<std::string, Moments>;

/// Reads each member's range of its saved state, as vectors on its device, whatever the layout and
/// the number of ranks that saved. `adapter` has the parameters that the manifest lists.
SavedMoments read_optimizer_state(RankFiles& files, const Manifest& manifest, std::size_t number,
                                  const OptimizerAdapter& adapter);

}  // namespace lockstep::detail
