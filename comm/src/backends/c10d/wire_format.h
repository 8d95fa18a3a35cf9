#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>

#include <lockstep/reduce.h>

namespace lockstep::detail {

inline at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

/// Fits a reduction to what NCCL offers, so that it means what it means on the host. NCCL has no
/// bool, int16 or complex, adds half precision in half precision, and may drop NaN from a minimum.
class WireFormat {
 public:
  /// The few reductions that no encoding fits take the host's route instead.
  static bool exists(at::ScalarType dtype, Reduce op);

  /// With `keeps_half`, half precision travels as it is, as on PyTorch's back end.
  WireFormat(at::ScalarType dtype, Reduce op, int ranks, bool keeps_half);

  /// The reduction that NCCL is to run.
  [[nodiscard]] Reduce op() const;

  /// A matrix with a row for each of the `parts` of `data`; a view, where that will do.
  [[nodiscard]] at::Tensor encode(const at::Tensor& data, std::int64_t parts) const;

  /// Writes one reduced row to `result`, which it may be a view of.
  void decode(const at::Tensor& row, const at::Tensor& result) const;

 private:
  [[nodiscard]] bool marks_nan() const;
  [[nodiscard]] bool is_native_half() const;

  at::ScalarType dtype_;
  Reduce op_;
  int ranks_;
  bool keeps_half_;
};

}  // namespace lockstep::detail
