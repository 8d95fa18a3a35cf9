#pragma once

#include "sharding/src/model_view.h"

namespace lockstep::detail {

/// Collective. Gives every rank the buffers of rank 0, in one call for each dtype. With `share`,
/// this rank's part of the step's weight, floating-point ones become the weighted mean instead.
void share_buffers(GroupImpl& group, const CollectiveCall& call, const ModelView& replica,
                   const std::optional<at::Tensor>& share);

}  // namespace lockstep::detail
