#pragma once

#include "launch/src/open_mpi.h"

namespace lockstep::launch {

struct RunOptions {
  /// 0 stands for one a GPU, or 1 where there is none.
  int ranks = 0;
  bool share_gpus = false;
  Arguments program{};
};

/// Exports the link plan, and becomes the `mpirun` of the job. Throws if it cannot.
[[noreturn]] void run(const RunOptions& options);

}  // namespace lockstep::launch
