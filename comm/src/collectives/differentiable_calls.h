#pragma once

#include "comm/src/collectives/group_impl.h"

// The exchanges behind <lockstep/differentiable.h>. Each is two checks: one that announces it,
// which an idle rank can join without knowing the tensor, and then that of a plain collective.

namespace lockstep::detail {

/// One collective, or its gradient.
struct DifferentiableCall {
  enum Form : std::uint32_t { all_gather, all_gather_ragged, all_reduce, reduce_scatter };

  Form form : 2;
  std::uint32_t is_mean : 1 = 0;
  std::uint32_t is_backward : 1 = 0;
  /// Pairs a backward with its forward.
  std::uint32_t number : 28 = 0;
};

struct DifferentiableResult {
  std::vector<at::Tensor> tensors;
  /// How many ranks had a tensor, and whether any of those needs a gradient.
  std::int64_t callers;
  bool needs_gradient;
};

/// Collective. Sums are not divided. `tensor` is unset on a rank that joins. In backward it is the
/// gradient of the result, which for a ragged gather is joined into one vector.
DifferentiableResult exchange(GroupImpl& group, DifferentiableCall step, const CallSite& site,
                              const std::optional<at::Tensor>& tensor, std::string error = {});

}  // namespace lockstep::detail
