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

at::IntArrayRef row_of(const at::Tensor& shapes, int rank) {
  return {shapes.const_data_ptr<std::int64_t>() + rank * shapes.size(1),
          static_cast<std::size_t>(shapes.size(1))};
}

std::int64_t elements_a_round(const GroupImpl& group, const at::Tensor& tensor) {
  return std::max<std::int64_t>(kRoundBytes / group.size() / tensor.element_size(), 1);
}

/// Copies a round's `rows` to their places from `start` on, without the padding.
void unpad(const at::Tensor& rows, std::int64_t start, const std::vector<at::Tensor>& results) {
  for (int rank = 0; rank < std::ssize(results); ++rank) {
    const at::Tensor target = results[rank].view(-1).slice(0, start, start + rows.size(1));
    target.copy_(rows[rank].narrow(0, 0, target.numel()));
  }
}

}  // namespace

std::vector<at::Tensor> gather_ragged(CheckedGroup& ranks, CollectiveCall call,
                                      const at::Tensor& tensor) {
  GroupImpl& group = GroupImpl::behind(ranks);
  const CallScope scope(call);
  if (take_input(call, tensor, group.size())) Route::propose(group, call, tensor.device());
  std::ranges::fill(call.shape, CollectiveCall::kAnyExtent);
  const CheckHeader outcome = group.check(call);
  const Route route = Route::of_gather(group, outcome, tensor.device(), call.root);
  const bool receives = call.root.value_or(group.rank()) == group.rank();

  const at::Tensor shapes = gather_shapes(group, tensor);
  std::vector<at::Tensor> results;
  std::int64_t longest = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    const at::IntArrayRef shape = row_of(shapes, rank);
    longest = std::max(longest, c10::multiply_integers(shape));
    if (receives) results.push_back(at::empty(shape, tensor.options()));
  }

  const at::Tensor values = tensor.reshape(-1);
  const std::int64_t step = elements_a_round(group, tensor);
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
    unpad(parts, start, results);
  }
  return results;
}

std::vector<at::Tensor> all_to_all_ragged(GroupImpl& group, CollectiveCall call,
                                          const std::vector<at::Tensor>& parts) {
  const CallScope scope(call);
  if (take_ragged_parts(call, parts, group.size()))
    Route::propose(group, call, parts.front().device());
  const CheckHeader outcome = group.check(call);
  const at::Tensor& like = parts.front();
  const Route route = Route::point_to_point(group, outcome, like.device(), std::nullopt);

  const at::Tensor sent_shapes = at::empty({group.size(), like.dim()}, at::kLong);
  const at::Tensor shapes = at::empty(sent_shapes.sizes(), at::kLong);
  const at::Tensor longest = at::empty({}, at::kLong).zero_();
  std::int64_t& most = *longest.data_ptr<std::int64_t>();
  std::vector<at::Tensor> values;
  for (int rank = 0; rank < group.size(); ++rank) {
    std::ranges::copy(parts[rank].sizes(),
                      sent_shapes.data_ptr<std::int64_t>() + rank * like.dim());
    most = std::max(most, values.emplace_back(parts[rank].reshape(-1)).numel());
  }
  if (like.dim() > 0) group.host().all_to_all(shapes, sent_shapes);
  group.host().all_reduce(longest, Reduce::max);
  std::vector<at::Tensor> results(group.size());
  for (int rank = 0; rank < group.size(); ++rank)
    results[rank] = at::empty(row_of(shapes, rank), like.options());

  const std::int64_t step = elements_a_round(group, like);
  for (std::int64_t start = 0; start < most; start += step) {
    const at::Tensor sent =
        route.output({group.size(), std::min(step, most - start)}, like.scalar_type()).zero_();
    for (int rank = 0; rank < group.size(); ++rank) {
      const at::Tensor own = values[rank].slice(0, start, start + step);
      sent[rank].narrow(0, 0, own.numel()).copy_(own.resolve_conj().resolve_neg());
    }
    const at::Tensor received = route.output(sent.sizes(), like.scalar_type());
    route.run(&Backend::all_to_all, received, sent);
    unpad(received, start, results);
  }
  return results;
}

}  // namespace lockstep::detail
