#pragma once

#include <string>
#include <vector>

#include "sharding/src/model/module_view.h"

namespace lockstep::detail {

/// A dropout or a normalisation whose mode is a constant in a model's code, as tracing leaves it.
struct FixedMode {
  /// The path of the module whose code has it; empty for the model itself.
  std::string module;
  bool is_dropout;
  bool is_training;
  /// The module is one of PyTorch's own layers, or a batch norm like theirs, so only tracing can
  /// have fixed its mode. In other code, the author may have.
  bool is_traced = false;
  /// Each of the model's methods comes to it, whatever branches it takes.
  bool always_runs = false;
};

std::vector<FixedMode> find_fixed_modes(const torch::jit::Module& model);

/// Makes TorchScript run this model's methods as they are written. After a few runs, its optimiser
/// would otherwise swap operators for others, which round differently and are not intercepted.
void keep_unoptimised(const torch::jit::Module& model);

}  // namespace lockstep::detail
