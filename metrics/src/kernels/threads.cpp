// The one file that is compiled with OpenMP. Without it, `at::parallel_for` is silently serial.

#include "metrics/src/kernels/threads.h"

#include <ATen/Parallel.h>

namespace lockstep::detail {

void in_parallel(std::int64_t count, std::int64_t grain,
                 const std::function<void(std::int64_t, std::int64_t)>& work) {
  at::parallel_for(0, count, grain, work);
}

}  // namespace lockstep::detail
