#pragma once

#include <string_view>

// The ways in which tensors can travel. One suite runs on each, chosen by LOCKSTEP_TEST_PATH:
//
//   window        host tensors, on one node (the default)
//   mpi           host tensors, with no shared memory
//   nodes         host tensors, on pretended nodes of two ranks each
//                 (CTest's `hosts` is this, where each node is a host of two_hosts.sh)
//   staging       the test device, through host memory
//   link          the test device, through the c10d adapter and the test back end
//   cuda-staging  a real GPU, through host memory
//   cuda-nccl     real GPUs, through NCCL; ranks share one where there are too few

namespace lockstep::testing {

/// The exit status that CTest reads as a skip.
inline constexpr int kSkipped = 77;

std::string_view test_path();

/// Prepares the process for a `World` on `test_path()`. False if this machine cannot take it.
[[nodiscard]] bool enter_test_path();

}  // namespace lockstep::testing
