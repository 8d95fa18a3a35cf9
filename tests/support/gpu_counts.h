#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// What this process has asked of its GPU, as the mock counts it. Without the mock, all is zero.

namespace lockstep::testing {

/// Whether the tests' tensors are on a mock GPU.
bool on_mock_gpus();
/// Whether they also travel through its NCCL.
bool on_mock_nccl();

/// One of the counters in docs/mock-gpus.md.
std::int64_t mock_count(const char* counter);

/// How often the host has waited for the GPU.
inline std::int64_t host_synchronisations() {
  return mock_count("host_syncs");
}

struct GpuCost {
  std::int64_t kernels;
  /// Copies and memsets.
  std::int64_t copies;
  /// Host synchronisations, and copies of pageable memory, for which a real driver may wait.
  std::int64_t waits;
  std::int64_t nccl_calls;
};
GpuCost cost_of(const std::function<void()>& work);

/// This rank's NCCL calls since the last time, in order, such as "all_reduce float32[120] in 4".
std::vector<std::string> take_link_log();

}  // namespace lockstep::testing
