#pragma once

#include <cstdint>

namespace mock {

/// A run of LibTorch's own CUDA code for one operator, whose kernels are counted and not executed.
struct DryRun {
  /// From the operator's first kernel on, device memory does not hold what its code expects.
  bool has_launched = false;
  std::int64_t launches = 0;
};

/// The calling thread's, or null.
DryRun*& dry_run();

/// Thrown through an operator that reads a result of its own kernels, as `nonzero` does.
struct NeedsData {};

/// Loads operators.cpp. Preloaded, it would bring LibTorch into mpirun and every shell.
void load_operators();

}  // namespace mock
