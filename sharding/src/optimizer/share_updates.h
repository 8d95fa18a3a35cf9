#pragma once

#include <span>

#include "sharding/src/tensors/partition.h"

namespace lockstep::detail {

struct Update {
  at::Tensor parameter;
  /// The same, contiguous and with new values in this rank's part.
  at::Tensor weights;
  Partition partition;
};

/// Collective. Gives each rank the others' parts, by all-gathers of bounded size. `on_host` says
/// whether any rank's weights are there.
void share_updates(CheckedGroup& group, const CollectiveCall& call, std::span<const Update> updates,
                   bool on_host);

}  // namespace lockstep::detail
