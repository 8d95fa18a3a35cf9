#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "comm/src/collectives/group_impl.h"

// The collectives behind `Group`, for callers that bring their own signature: an operation's name,
// a problem to pass on, or a cue. Each checks the arguments, agrees on the call and picks a route.
// `call.op` and `call.root` hold the reduction and the root.

namespace lockstep::detail {

/// The end of an asynchronous call.
struct Work {
  std::function<bool()> is_ready;
  std::function<void()> wait;
};

struct Gathered {
  at::Tensor parts;
  CheckHeader outcome;
};

void broadcast(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
/// Returns the merged ballot.
CheckHeader all_reduce(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
Work start_all_reduce(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
void reduce(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
at::Tensor reduce_scatter(GroupImpl& group, CollectiveCall call, const at::Tensor& parts);
at::Tensor scatter(GroupImpl& group, CollectiveCall call, const at::Tensor& parts);
at::Tensor all_to_all(GroupImpl& group, CollectiveCall call, const at::Tensor& parts);

void all_gather_into(GroupImpl& group, CollectiveCall call, const at::Tensor& parts,
                     const at::Tensor& tensor);

/// To `call.root`, or to every rank where that is unset.
Gathered gather(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor);
std::vector<at::Tensor> gather_ragged(GroupImpl& group, CollectiveCall call,
                                      const at::Tensor& tensor);

}  // namespace lockstep::detail
