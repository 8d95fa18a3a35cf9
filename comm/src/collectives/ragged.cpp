#include <algorithm>

#include <ATen/ops/empty.h>

#include "comm/src/collectives/arguments.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/collectives/route.h"

namespace lockstep::detail {
namespace {

/// Back ends take equal parts, so ragged ones go in padded rounds. This bounds a round's memory,
/// which padding everything to the longest part would not.
constexpr std::int64_t kRoundBytes = 32 << 20;

/// Every rank's shape, as the rows of a matrix.
at::Tensor gather_shapes(GroupImpl& group, const at::Tensor& tensor) {
  const at::Tensor own = at::empty({tensor.dim()}, at::kLong);
  std::ranges::copy(tensor.sizes(), own.data_ptr<std::int64_t>());
  at::Tensor shapes = at::empty({group.size(), tensor.dim()}, at::kLong);
  if (tensor.dim() > 0) group.host().all_gather(shapes, own);
  return shapes;
}

}  // namespace

std::vector<at::Tensor> gather_ragged(GroupImpl& group, CollectiveCall call,
                                      const at::Tensor& tensor) {
  const BelowAutograd guard;
  if (take_input(call, tensor, group.size())) Route::propose(group, call, tensor.device());
  std::ranges::fill(call.shape, CollectiveCall::kAnyExtent);
  const CheckHeader outcome = group.check(call);
  const Route route = Route::of_gather(group, outcome, tensor.device(), call.root);
  const bool receives = call.root.value_or(group.rank()) == group.rank();

  const at::Tensor shapes = gather_shapes(group, tensor);
  std::vector<at::Tensor> results;
  std::int64_t longest = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    const at::IntArrayRef shape(shapes.const_data_ptr<std::int64_t>() + rank * tensor.dim(),
                                tensor.dim());
    longest = std::max(longest, c10::multiply_integers(shape));
    if (receives) results.push_back(at::empty(shape, tensor.options()));
  }

  const at::Tensor values = tensor.reshape(-1);
  const std::int64_t step =
      std::max<std::int64_t>(kRoundBytes / group.size() / tensor.element_size(), 1);
  for (std::int64_t start = 0; start < longest; start += step) {
    const std::int64_t count = std::min(step, longest - start);
    const at::Tensor own = values.slice(0, start, start + count);
    const bool needs_padding = own.numel() < count;
    const at::Tensor part =
        needs_padding ? route.output({count}, tensor.scalar_type()).zero_() : route.input(own);
    if (needs_padding) part.narrow(0, 0, own.numel()).copy_(own);

    const at::Tensor parts =
        receives ? route.output({group.size(), count}, tensor.scalar_type()) : at::Tensor();
    if (call.root) {
      route.run(&Backend::gather, parts, part, *call.root);
    } else {
      route.run(&Backend::all_gather, parts, part);
    }
    for (int rank = 0; rank < std::ssize(results); ++rank) {
      const at::Tensor target = results[rank].view(-1).slice(0, start, start + count);
      target.copy_(parts[rank].narrow(0, 0, target.numel()), /*non_blocking=*/true);
    }
  }
  return results;
}

}  // namespace lockstep::detail
