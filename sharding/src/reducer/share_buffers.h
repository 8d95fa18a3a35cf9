#pragma once

#include "sharding/src/model/model_view.h"

namespace lockstep::detail {

/// Collective. Gives every rank the buffers of rank 0, in one call for each dtype. With `share`,
/// this rank's part of the step's weight, floating-point ones become the weighted mean instead.
void share_buffers(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
                   const std::optional<at::Tensor>& share);

struct IdleRanks {
  /// The first rank that is not idle.
  int first_other;
  bool includes_this;
};

/// Collective. Gives idle ranks the buffers that a forward pass would have changed, as that of
/// spectral norm does. Batch norm's buffers are left alone, since an idle rank joins those layers.
void catch_up_buffers(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
                      IdleRanks idle);

}  // namespace lockstep::detail
