// A program that starts MPI itself: `own_mpi multiple|single|small-files`.

#include <sys/resource.h>

#include <string_view>

#include <ATen/ops/ones.h>
#include <fmt/format.h>
#include <mpi.h>

#include <lockstep/data_parallel.h>
#include <lockstep/world.h>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const std::string_view mode = argv[1];
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, mode == "single" ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE,
                  &provided);
  // Shared memory is a file, so this rules it out.
  const rlimit small{.rlim_cur = 1 << 16, .rlim_max = RLIM_INFINITY};
  if (mode == "small-files") setrlimit(RLIMIT_FSIZE, &small);
  {
    const lockstep::World world;
    int sum = world.all_reduce(world.rank() + 1);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    const at::Tensor weights = at::ones({1 << 20}).requires_grad_();
    lockstep::DataParallel({weights}, world).backward(weights.sum().mul(world.rank()), 1);
    fmt::print("sum={} gradient={}\n", sum, weights.grad().mean().item<float>());
  }
  MPI_Finalize();
}
