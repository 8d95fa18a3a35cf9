#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

// Passes over all the gradients of a step, in multi-tensor operators. The tensors may differ in
// dtype.

namespace lockstep::detail {

void scale_all(const std::vector<at::Tensor>& tensors, const at::Tensor& factor);

/// Multiplies by `factor`, and returns whether all values are finite. Waits for the device.
bool unscale_and_check(const std::vector<at::Tensor>& tensors, double factor);

/// The 2-norm of them all, in float unless one is double. Its rounding depends on their order in
/// the list and not on the buckets, which a resumed run arranges anew.
at::Tensor norm_of_all(const std::vector<at::Tensor>& tensors, at::Device device);

/// Whether `values` differ from `reference` by no more than some hundred roundings of its largest
/// element. Waits for the device.
bool is_within_rounding(const at::Tensor& values, const at::Tensor& reference);

}  // namespace lockstep::detail
