#include "comm/src/collectives/arguments.h"

#include <vector>

#include <ATen/MemoryOverlap.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/src/backends/reduction.h"

namespace lockstep::detail {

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
    call.set_error(
        "expected a tensor, got an undefined one. Pass an empty tensor if there is no data.");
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
  if (parts.sizes() != shape || parts.dtype() != tensor.dtype() ||
      parts.device() != tensor.device()) {
    call.set_error(fmt::format("expected room for {} on {}, got {} on {}. Allocate that.",
                               describe(tensor.scalar_type(), shape), tensor.device().str(),
                               describe(parts.scalar_type(), parts.sizes()), parts.device().str()));
  }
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
