#include "sharding/src/tensors/gradient_math.h"

#include <map>

#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include "comm/internal/tensors.h"
#include "sharding/src/tensors/segments.h"

namespace lockstep::detail {
namespace {

/// The multi-tensor operators fall back to a launch for each tensor unless all have one dtype.
std::map<at::ScalarType, std::vector<at::Tensor>> by_dtype(const std::vector<at::Tensor>& tensors) {
  std::map<at::ScalarType, std::vector<at::Tensor>> groups;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() > 0) groups[tensor.scalar_type()].push_back(tensor);
  }
  return groups;
}

/// The same values in fewer tensors, in an order that does not depend on where they lie in memory.
std::vector<at::Tensor> with_small_ones_packed(const std::vector<at::Tensor>& tensors) {
  constexpr std::int64_t kSmall = 1 << 16;
  std::vector<at::Tensor> result;
  std::vector<Segment> small;
  std::int64_t count = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() >= kSmall || tensor.layout() != at::kStrided ||
        !tensor.is_non_overlapping_and_dense()) {
      result.push_back(tensor);
      continue;
    }
    small.push_back({&tensor, {0, tensor.numel()}});
    count += tensor.numel();
    // The CPU adds up a tensor's squares in order, which loses digits over a long one.
    if (count < kSmall || !tensor.is_cpu()) continue;
    result.push_back(pack(std::exchange(small, {})));
    count = 0;
  }
  if (!small.empty()) result.push_back(pack(small));
  return result;
}

}  // namespace

void scale_all(const std::vector<at::Tensor>& tensors, const at::Tensor& factor) {
  for (const auto& [dtype, alike] : by_dtype(tensors)) at::_foreach_mul_(alike, factor);
}

bool unscale_and_check(const std::vector<at::Tensor>& tensors, double factor) {
  if (tensors.empty()) return true;
  const at::TensorOptions floats = tensors.front().options().dtype(at::kFloat);
  at::Tensor overflows = at::zeros({1}, floats);
  for (const auto& [dtype, alike] : by_dtype(tensors)) {
    if (dtype == at::kFloat) {
      at::_amp_foreach_non_finite_check_and_unscale_(alike, overflows,
                                                     at::full({1}, factor, floats));
      continue;
    }
    // That operator takes its factor as a float, and does not take every dtype.
    for (const at::Tensor& tensor : alike) {
      tensor.mul_(factor);
      const auto [least, most] =
          (tensor.is_complex() ? at::view_as_real(tensor) : tensor).aminmax();
      overflows.add_(least.sub(least).add_(most).sub_(most).isnan());
    }
  }
  return overflows.item<float>() == 0;
}

at::Tensor norm_of_all(const std::vector<at::Tensor>& tensors, at::Device device) {
  std::vector<at::Tensor> norms;
  for (const auto& [dtype, alike] : by_dtype(tensors)) {
    norms.push_back(at::linalg_vector_norm(
        at::stack(at::_foreach_norm(with_small_ones_packed(alike), 2, accumulation_type(dtype)))));
  }
  if (norms.empty()) return at::zeros({}, at::device(device).dtype(at::kFloat));
  return norms.size() == 1 ? norms.front() : at::linalg_vector_norm(at::stack(norms));
}

bool is_within_rounding(const at::Tensor& values, const at::Tensor& reference) {
  const at::ScalarType real = c10::toRealValueType(values.scalar_type());
  if (values.numel() == 0 || !at::isFloatingType(real)) return values.equal(reference);
  // Two bfloat16 roundings are all that the 16-bit types can be allowed.
  const double tolerance = real == at::kDouble ? 0x1p-42 : real == at::kFloat ? 0x1p-13 : 0x1p-6;
  const auto largest = reference.abs().nan_to_num(0, 0, 0).max().item<double>();
  // Those are so coarse that each element has to be held to its own size.
  const bool is_coarse = c10::elementSize(real) == 2;
  return values.allclose(reference, is_coarse ? tolerance : 0,
                         tolerance * largest / (is_coarse ? 32 : 1), /*equal_nan=*/true);
}

}  // namespace lockstep::detail
