#pragma once

#include <cmath>
#include <string>

#include <torch/nn/module.h>

// What the training examples have in common.

namespace examples {

/// The type that a `--dtype` flag names.
inline at::ScalarType dtype_named(const std::string& name) {
  return name == "float64" ? at::kDouble : name == "bfloat16" ? at::kBFloat16 : at::kFloat;
}

/// The norm of all parameters and floating-point buffers: one number to compare runs by.
inline double weights_l2(const torch::nn::Module& model) {
  double sum = 0;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.is_floating_point())
        sum += tensor.detach().to(at::kDouble).square().sum().item<double>();
    }
  }
  return std::sqrt(sum);
}

}  // namespace examples
