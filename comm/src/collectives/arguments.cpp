#include "comm/src/collectives/arguments.h"

#include <vector>

#include <ATen/MemoryOverlap.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/src/backends/reduction.h"

namespace lockstep::detail {
namespace {

/// Checks that `result` has `shape`, and the dtype and device of `input`.
bool take_room(CollectiveCall& call, const at::Tensor& result, at::IntArrayRef shape,
               const at::Tensor& input) {
  if (result.sizes() != shape || result.dtype() != input.dtype() ||
      result.device() != input.device()) {
    call.set_error(fmt::format("expected room for {} on {}, got {} on {}. Allocate that.",
                               describe(input.scalar_type(), shape), input.device().str(),
                               describe_tensor(result), result.device().str()));
  }
  return call.error.empty();
}

}  // namespace

void check_root(CollectiveCall& call, int group_size) {
  if (call.root && (*call.root < 0 || *call.root >= group_size)) {
    call.set_error(
        fmt::format("expected a root from 0 to {}, got {}. A root is a rank in this group.",
                    group_size - 1, *call.root));
  }
}

bool take_input(CollectiveCall& call, const at::Tensor& tensor, int group_size) {
  check_root(call, group_size);
  if (!tensor.defined()) {
    call.set_error("expected a tensor, got none. Pass an empty tensor if there is no data.");
  } else if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    call.set_error(
        "expected a dense tensor, got a sparse, nested or quantized one. Convert it first, "
        "with to_dense() or dequantize().");
  } else if (tensor.is_meta()) {
    call.set_error(
        "expected a tensor with data, got one on the meta device. Put it on a real device.");
  } else {
    call.dtype = tensor.scalar_type();
    call.shape.assign(tensor.sizes().begin(), tensor.sizes().end());
    if (call.op && !can_reduce(*call.dtype, *call.op)) {
      call.set_error(
          fmt::format("the {} is not defined for {}. Convert the values to float32 first.",
                      name_of(*call.op), c10::getDtypeNames(*call.dtype).first));
    }
  }
  return call.error.empty();
}

bool take_in_place(CollectiveCall& call, const at::Tensor& tensor, int group_size) {
  if (take_input(call, tensor, group_size) && !tensor.is_contiguous() &&
      at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    call.set_error(
        "expected a tensor that can be overwritten, got an expanded one whose elements "
        "share memory. Pass a clone().");
  }
  return call.error.empty();
}

bool take_parts(CollectiveCall& call, const at::Tensor& parts, int group_size) {
  if (take_input(call, parts, group_size) && (parts.dim() == 0 || parts.size(0) != group_size)) {
    call.set_error(
        fmt::format("expected the shape [{}, ...], with a part for each rank, got [{}]. "
                    "Stack or reshape the parts.",
                    group_size, fmt::join(parts.sizes(), ", ")));
  }
  return call.error.empty();
}

bool take_result(CollectiveCall& call, const at::Tensor& parts, const at::Tensor& tensor,
                 int group_size) {
  take_in_place(call, parts, group_size);
  if (!take_input(call, tensor, group_size)) return false;
  at::DimVector shape{group_size};
  shape.append(call.shape);
  return take_room(call, parts, shape, tensor);
}

bool take_part(CollectiveCall& call, const at::Tensor& part, const at::Tensor& parts,
               int group_size) {
  take_in_place(call, part, group_size);
  return take_parts(call, parts, group_size) &&
         take_room(call, part, parts.sizes().slice(1), parts);
}

bool take_ragged_parts(CollectiveCall& call, const std::vector<at::Tensor>& parts, int group_size) {
  if (std::ssize(parts) != group_size) {
    call.set_error(
        fmt::format("expected {} tensors, one for each rank, got {}. Pass empty ones where there "
                    "is nothing to send.",
                    group_size, parts.size()));
  }
  for (const at::Tensor& part : parts) {
    if (!take_input(call, part, group_size)) break;
    const at::Tensor& first = parts.front();
    if (part.dtype() == first.dtype() && part.dim() == first.dim() &&
        part.device() == first.device())
      continue;
    call.set_error(fmt::format(
        "expected tensors of one dtype, device and number of dimensions, got {} on {} "
        "and {} on {}. Convert them.",
        describe_tensor(first), first.device().str(), describe_tensor(part), part.device().str()));
  }
  std::ranges::fill(call.shape, CollectiveCall::kAnyExtent);
  return call.error.empty();
}

std::string split_every_problem(int group_size, int n) {
  if (n > 0 && group_size % n == 0) return {};
  std::vector<int> divisors;
  for (int candidate = 1; candidate <= group_size; ++candidate) {
    if (group_size % candidate == 0) divisors.push_back(candidate);
  }
  return fmt::format("{} ranks do not divide into groups of {}. The sizes that would: {}.",
                     group_size, n, fmt::join(divisors, ", "));
}

}  // namespace lockstep::detail
