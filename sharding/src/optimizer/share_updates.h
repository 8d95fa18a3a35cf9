#pragma once

#include <span>

#include "sharding/src/partition.h"

namespace lockstep::detail {

struct Update {
  at::Tensor parameter;
  Partition partition;
  /// The new values of this rank's part, as a vector of any floating-point type.
  at::Tensor own;
};

/// Collective. Writes every rank's parts into the parameters, by all-gathers of bounded size.
void share_updates(Communicator& group, const Signature& call, std::span<const Update> updates);

}  // namespace lockstep::detail
