#pragma once

#include <chrono>
#include <cstdlib>
#include <string>

// The mock stands in for CUDA, NCCL and NVML below an unchanged LibTorch. docs/mock-gpus.md says
// how to use it. Its state is never destroyed, since LibTorch calls CUDA from static destructors.

namespace mock {

inline std::string setting(const char* variable, const std::string& otherwise = "") {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : otherwise;
}

/// At the bandwidth in GB/s that `variable` sets; zero without one.
inline std::chrono::nanoseconds time_to_move(std::size_t bytes, const char* variable) {
  const double rate = std::stod(setting(variable, "inf"));
  return std::chrono::nanoseconds(static_cast<long>(static_cast<double>(bytes) / rate));
}

/// Empty for a process that no launcher started.
inline std::string rank() {
  return setting("OMPI_COMM_WORLD_RANK", setting("RANK"));
}

}  // namespace mock
