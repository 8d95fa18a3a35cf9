#pragma once

#include <ATen/core/Tensor.h>

#include "comm/internal/collective_call.h"

// Checks of a collective's arguments. They throw nothing: they record an error in the call,
// which its check then throws on every rank.

namespace lockstep::detail {

/// As `take_input`, for a tensor that the call overwrites.
bool take_in_place(CollectiveCall& call, const at::Tensor& tensor, int group_size);

/// As `take_input`, for a tensor with a part for each rank.
bool take_parts(CollectiveCall& call, const at::Tensor& parts, int group_size);

/// As `take_input`, where `parts` is to be overwritten with a `tensor` from each rank.
bool take_result(CollectiveCall& call, const at::Tensor& parts, const at::Tensor& tensor,
                 int group_size);

/// As `take_parts`, where `part` is to be overwritten with one of them.
bool take_part(CollectiveCall& call, const at::Tensor& part, const at::Tensor& parts,
               int group_size);

/// As `take_input`, for a tensor for each rank, which may differ in their extents.
bool take_ragged_parts(CollectiveCall& call, const std::vector<at::Tensor>& parts, int group_size);

/// Why `split_every(n)` cannot split `group_size` ranks; empty if it can.
std::string split_every_problem(int group_size, int n);

}  // namespace lockstep::detail
