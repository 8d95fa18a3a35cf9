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
at::Tensor scatter(GroupImpl& group, CollectiveCall call, const at::Tensor& parts);
/// The result is `room`, which is like `parts`, if the back end can fill that.
at::Tensor all_to_all(GroupImpl& group, CollectiveCall call, const at::Tensor& parts,
                      const at::Tensor& room = {});

void all_gather_into(GroupImpl& group, CollectiveCall call, const at::Tensor& parts,
                     const at::Tensor& tensor);

// These take a tensor for each rank.

/// A result is that rank's tensor of `room` if that has its size and the back end can fill it.
std::vector<at::Tensor> all_to_all_ragged(GroupImpl& group, CollectiveCall call,
                                          const std::vector<at::Tensor>& parts,
                                          at::TensorList room = {});
/// Each of `parts` has the dtype and size of `tensor`. A rank that is not the root has none.
void gather_into(GroupImpl& group, CollectiveCall call, at::TensorList parts,
                 const at::Tensor& tensor);
/// Likewise, for ranks that all know what is coming.
void scatter_into(GroupImpl& group, CollectiveCall call, const at::Tensor& part,
                  at::TensorList parts);

/// The asynchronous form of any of them. `calls` use `tensors`, on `device`, and return the
/// results. The group must outlive the work.
Work start(GroupImpl& group, at::Device device, const std::vector<at::Tensor>& tensors,
           WorkQueue::Task calls);

}  // namespace lockstep::detail
