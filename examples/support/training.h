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
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) {
      // `Module::to` turns batch norm's counter into a float too, but it is no weight.
      if (!item->is_floating_point() || item.key().ends_with("num_batches_tracked")) continue;
      sum += item->detach().to(at::kDouble).square().sum().item<double>();
    }
  }
  return std::sqrt(sum);
}

}  // namespace examples
