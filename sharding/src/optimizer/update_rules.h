#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

// The arithmetic of LibTorch's element-wise optimizers, in ATen's fused and multi-tensor operators.

namespace lockstep::detail {

/// An optimizer's options, by their names in LibTorch. A flag is 0 or 1.
using Hyperparameters = std::map<std::string, double>;

/// Vectors of one dtype and device. The lists have an entry each for the same elements.
struct Operands {
  using Tensors = std::vector<at::Tensor>;

  Tensors weights{};
  /// A rule leaves these as they are.
  Tensors gradients{};
  std::map<std::string, Tensors> state{};
  /// The number of this update, from 1. A rule that does not count tells only the first apart.
  std::int64_t step = 1;
};

struct UpdateRule {
  /// The state that these options need, by its names in LibTorch, with the value that it starts at.
  using InitialState = std::map<std::string, double>;

  InitialState (*initial_state)(const Hyperparameters& options, const Hyperparameters& defaults);
  void (*apply)(const Hyperparameters& options, const Operands& operands);
  bool counts_steps = true;
};

extern const UpdateRule sgd_rule;
extern const UpdateRule adam_rule;
extern const UpdateRule adamw_rule;
extern const UpdateRule rmsprop_rule;
extern const UpdateRule adagrad_rule;

}  // namespace lockstep::detail
