#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include "comm/src/collectives/group_impl.h"

// The collectives behind `Group` that comm/internal/group.h does not show. They work alike.

namespace lockstep::detail {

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

/// The asynchronous form of any of them. `calls` use `tensors`, on `device`, and return the
/// results. The group must outlive the work.
Work start(GroupImpl& group, at::Device device, const std::vector<at::Tensor>& tensors,
           WorkQueue::Task calls);

}  // namespace lockstep::detail
