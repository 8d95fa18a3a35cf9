#pragma once

#include <filesystem>
#include <string_view>

// The ways in which tensors can travel. One suite runs on each, chosen by LOCKSTEP_TEST_PATH:
//
//   window        host tensors, on one node (the default)
//   messages      host tensors, with no shared memory and no MPI
//   mpi           host tensors, with no shared memory
//   nodes         host tensors, on pretended nodes of two ranks each
//                 (CTest's `hosts` is this, where each node is a host of two_hosts.sh)
//   cuda-staging  GPUs, real or mock, through host memory
//   cuda-nccl     GPUs, through NCCL; ranks share one where there are too few
//
// CTest starts `mpi`, `nodes` and any path that ends in `-mpirun` by mpirun, and the rest directly.

namespace lockstep::testing {

/// The exit status that CTest reads as a skip.
inline constexpr int kSkipped = 77;

std::string_view test_path();

/// A file or folder that tests read.
std::filesystem::path test_data(std::string_view name);

/// Prepares the process for a `World` on `test_path()`. False if this machine cannot take it.
[[nodiscard]] bool enter_test_path();

}  // namespace lockstep::testing
