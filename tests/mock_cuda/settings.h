#pragma once

#include <cstdlib>
#include <string>

// The mock stands in for CUDA, NCCL and NVML below an unchanged LibTorch. docs/mock-gpus.md says
// how to use it. Its state is never destroyed, since LibTorch calls CUDA from static destructors.

namespace mock {

inline std::string setting(const char* variable, const std::string& otherwise = "") {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : otherwise;
}

/// Empty for a process that no launcher started.
inline std::string rank() {
  return setting("OMPI_COMM_WORLD_RANK", setting("RANK"));
}

}  // namespace mock
