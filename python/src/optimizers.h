#pragma once

#include "sharding/src/optimizer/algorithm.h"

namespace lockstep::python {

/// What the core has of a Python optimizer: a `ShardedOptimizer` that does its work, or a copy of
/// its options and state for a checkpoint. Python's parameter groups are the ones that count.
struct OptimizerHandle {
  /// Set for an optimizer that the core does not know.
  std::unique_ptr<detail::Algorithm> opaque{};
  const detail::Algorithm* algorithm = nullptr;
  std::unique_ptr<torch::optim::Optimizer> optimizer{};
};

}  // namespace lockstep::python
