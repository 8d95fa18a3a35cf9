#pragma once

#include <vector>

#include <lockstep/group.h>

/// Collectives that autograd sees. They are checked as those of `Group` are, and so is the call
/// that each makes in backward. A rank's tensor gets the gradient of all ranks' losses, so a loss
/// over the global batch trains under `DataParallel` as it would in one process.
///
/// A rank that calls `DataParallel::idle` in their place takes part without data. In any group but
/// that of the `DataParallel`, all ranks have to make the first such call themselves.
namespace lockstep::differentiable {

/// Every rank's `tensor`, stacked. It throws if a rank is idle, which has no part to stack.
[[nodiscard]] LOCKSTEP_API at::Tensor all_gather(const at::Tensor& tensor, const Group& group,
                                                 CallSite site = {});

/// Every rank's `tensor`, where ranks agree on the dtype and the number of dimensions only. An idle
/// rank's has no rows.
[[nodiscard]] LOCKSTEP_API std::vector<at::Tensor> all_gather_ragged(const at::Tensor& tensor,
                                                                     const Group& group,
                                                                     CallSite site = {});

/// The sum or the mean over the ranks that are not idle, in a new tensor.
[[nodiscard]] LOCKSTEP_API at::Tensor all_reduce(const at::Tensor& tensor, const Group& group,
                                                 Reduce op = Reduce::sum, CallSite site = {});

/// The same of their `parts[rank()]`, where `parts` has the shape `[size(), ...]`.
[[nodiscard]] LOCKSTEP_API at::Tensor reduce_scatter(const at::Tensor& parts, const Group& group,
                                                     Reduce op = Reduce::sum, CallSite site = {});

}  // namespace lockstep::differentiable
