#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include "comm/src/collectives/group_impl.h"

// The collectives behind `Group`, for callers that describe the call themselves: with an
// operation's name, an error to pass on, or a join tag. Each checks its arguments and the call, and
// picks a route. `call.op` and `call.root` hold the reduction and the root.

namespace lockstep::detail {

struct Gathered {
  at::Tensor parts;
  CheckHeader outcome;
};

void broadcast(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
/// Returns the merged header.
CheckHeader all_reduce(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
void reduce(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
at::Tensor reduce_scatter(GroupImpl& group, CollectiveCall call, const at::Tensor& parts);
void reduce_scatter_into(GroupImpl& group, CollectiveCall call, const at::Tensor& part,
                         const at::Tensor& parts);
std::vector<at::Tensor> all_to_all_ragged(GroupImpl& group, CollectiveCall call,
                                          const std::vector<at::Tensor>& parts);
at::Tensor scatter(GroupImpl& group, CollectiveCall call, const at::Tensor& parts);
/// For ranks that all know what is coming. Only the root's `parts` are read.
void scatter_into(GroupImpl& group, CollectiveCall call, const at::Tensor& part,
                  const at::Tensor& parts);
at::Tensor all_to_all(GroupImpl& group, CollectiveCall call, const at::Tensor& parts);

void all_gather_into(GroupImpl& group, CollectiveCall call, const at::Tensor& parts,
                     const at::Tensor& tensor);

/// To `call.root`, or to every rank where that is unset.
Gathered gather(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
std::vector<at::Tensor> gather_ragged(GroupImpl& group, CollectiveCall call,
                                      const at::Tensor& tensor);

/// The asynchronous form of any of them. `calls` use `tensors`, on `device`, and return the
/// results. The group must outlive the work.
Work start(GroupImpl& group, at::Device device, const std::vector<at::Tensor>& tensors,
           WorkQueue::Task calls);

}  // namespace lockstep::detail
