#include <ATen/ops/zeros.h>
#include <mpi.h>

#include "bench/contest.h"
#include "comm/internal/async_reducer.h"

namespace lockstep::bench {

void sum_buckets(const Contest& contest) {
  constexpr int kCount = (16 << 20) / sizeof(float);
  detail::AsyncReducer sums(detail::CheckedGroup::of(contest.world),
                            {.operation = "bench", .site = {}}, at::kCPU, "the sum");
  const at::Tensor bucket = sums.allocate(kCount, at::kFloat).fill_(contest.world.rank() + 1);
  const at::Tensor buffer = bucket.clone();
  const auto by_lockstep = [&] {
    sums.start_sum(bucket);
    sums.finish();
    return bucket[-1].item<double>();
  };
  const at::Tensor shared = contest.world.allocate_shared({kCount}).copy_(bucket);
  const auto by_user = [&] {
    contest.world.all_reduce(shared);
    return shared[-1].item<double>();
  };
  const auto by_mpi = [&] {
    MPI_Allreduce(MPI_IN_PLACE, buffer.data_ptr(), kCount, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    return buffer[-1].item<double>();
  };
  contest.race({{"bucket", by_lockstep}, {"shared", by_user}, {"bucket_mpi", by_mpi}}, 31);
}

}  // namespace lockstep::bench
