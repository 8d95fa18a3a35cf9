// The collectives that take or give a tensor for each rank.

#include <algorithm>

#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "comm/src/collectives/arguments.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/collectives/route.h"

namespace lockstep::detail {
namespace {

/// MPI and the GPUs' links take equal parts, so ragged ones go in padded rounds. This bounds a
/// round's memory, which padding everything to the longest part would not.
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

/// A tensor that is not plain does not count, since a back end gets a copy of it.
bool overlaps_any(const at::Tensor& tensor, at::TensorList others) {
  return is_plain(tensor) && std::ranges::any_of(others, [&](const at::Tensor& other) {
           return is_plain(other) && overlap(tensor, other);
         });
}

/// Sends a tensor to each rank, or one to all ranks or to `root`. All tensors are plain and on the
/// route's place, and no rank's has more than `longest` elements. A padded round takes `step`.
void transfer(const GroupImpl& group, const Route& route, std::optional<int> root,
              at::TensorList received, at::TensorList sent, std::int64_t longest,
              std::int64_t step) {
  if (route.try_move(received, sent, longest * sent.front().element_size(), root)) return;
  const at::ScalarType dtype = sent.front().scalar_type();
  for (std::int64_t start = 0; start < longest; start += step) {
    const std::int64_t count = std::min(step, longest - start);
    const auto piece_of = [&](const at::Tensor& tensor) {
      return tensor.view(-1).slice(0, start, start + count);
    };
    at::Tensor padded = piece_of(sent.front());
    if (sent.size() > 1 || padded.numel() < count) {
      padded = route.output({std::ssize(sent), count}, dtype).zero_();
      for (int rank = 0; rank < std::ssize(sent); ++rank) {
        const at::Tensor piece = piece_of(sent[rank]);
        padded[rank].narrow(0, 0, piece.numel()).copy_(piece);
      }
    }
    const at::Tensor rows =
        received.empty() ? at::Tensor() : route.output({group.size(), count}, dtype);
    if (root) {
      route.run(&Backend::gather, rows, padded, *root);
    } else {
      route.run(sent.size() > 1 ? &Backend::all_to_all : &Backend::all_gather, rows, padded);
    }
    for (int rank = 0; rank < std::ssize(received); ++rank) {
      const at::Tensor piece = piece_of(received[rank]);
      piece.copy_(rows[rank].narrow(0, 0, piece.numel()));
    }
  }
}

std::vector<at::Tensor> inputs_of(const Route& route, at::TensorList tensors) {
  return c10::fmap(tensors, [&](const at::Tensor& tensor) { return route.input(tensor); });
}

std::vector<at::Tensor> deliver_all(const Route& route, std::vector<at::Tensor> results) {
  for (at::Tensor& result : results) result = route.deliver(result);
  return results;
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
    if (receives) results.push_back(route.output(shape, tensor.scalar_type()));
  }
  transfer(group, route, call.root, results, route.input(tensor), longest,
           elements_a_round(group, tensor));
  return deliver_all(route, std::move(results));
}

std::vector<at::Tensor> all_to_all_ragged(GroupImpl& group, CollectiveCall call,
                                          const std::vector<at::Tensor>& parts,
                                          at::TensorList room) {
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
  for (int rank = 0; rank < group.size(); ++rank) {
    std::ranges::copy(parts[rank].sizes(),
                      sent_shapes.data_ptr<std::int64_t>() + rank * like.dim());
    most = std::max(most, parts[rank].numel());
  }
  if (like.dim() > 0) group.host().all_to_all(shapes, sent_shapes);
  group.host().all_reduce(longest, Reduce::max);
  std::vector<at::Tensor> results(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    const at::IntArrayRef shape = row_of(shapes, rank);
    const bool fits = !room.empty() && room[rank].dtype() == like.dtype() &&
                      room[rank].numel() == c10::multiply_integers(shape) &&
                      !overlaps_any(room[rank], parts);
    results[rank] = fits ? route.output(room[rank]) : route.output(shape, like.scalar_type());
  }
  transfer(group, route, std::nullopt, results, inputs_of(route, parts), most,
           elements_a_round(group, like));
  return deliver_all(route, std::move(results));
}

void gather_into(GroupImpl& group, CollectiveCall call, at::TensorList parts,
                 const at::Tensor& tensor) {
  const CallScope scope(call);
  for (const at::Tensor& part : parts) take_in_place(call, part, group.size());
  if (take_input(call, tensor, group.size())) Route::propose(group, call, tensor.device());
  // The same check and the same one round as those of `gather`, which other ranks may be calling.
  call.header.flags |= CheckHeader::no_payload;
  const Route route = Route::of_gather(group, group.check(call), tensor.device(), call.root);
  const auto results = c10::fmap(parts, [&](const at::Tensor& part) { return route.output(part); });
  const at::Tensor own = route.input(overlaps_any(tensor, parts) ? tensor.clone() : tensor);
  transfer(group, route, call.root, results, own, own.numel(), own.numel());
  for (std::size_t rank = 0; rank < parts.size(); ++rank) write_back(parts[rank], results[rank]);
}

void scatter_into(GroupImpl& group, CollectiveCall call, const at::Tensor& part,
                  at::TensorList parts) {
  const CallScope scope(call);
  for (const at::Tensor& each : parts) take_input(call, each, group.size());
  if (take_in_place(call, part, group.size())) Route::propose(group, call, part.device());
  const CheckHeader outcome = group.check(call);
  const Route route = Route::point_to_point(group, outcome, part.device(), call.root);
  if (part.numel() == 0) return;
  std::vector<at::Tensor> sent = inputs_of(route, parts);
  for (at::Tensor& each : sent) each = each.view(-1);
  std::vector<at::Tensor> received(group.size());
  const at::Tensor result = received[*call.root] =
      overlaps_any(part, parts) ? route.output(part.sizes(), part.scalar_type())
                                : route.output(part);
  sent.resize(group.size());
  if (!route.try_move(received, sent, static_cast<std::int64_t>(part.nbytes()))) {
    route.run(&Backend::scatter, result, parts.empty() ? at::Tensor() : at::stack(sent),
              *call.root);
  }
  write_back(part, result);
}

}  // namespace lockstep::detail
