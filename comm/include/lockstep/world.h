#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include <lockstep/export.h>
#include <lockstep/group.h>
#include <lockstep/profile.h>
#include <lockstep/store.h>

namespace lockstep {

struct WorldOptions {
  /// How long a rank waits for the others in one call before it throws. The default is
  /// `lockstep run --timeout` or `LOCKSTEP_TIMEOUT`, in seconds, or else ten minutes. A warning
  /// comes after 30 s, or after half the timeout if that is sooner. See also `LongWait`.
  std::optional<std::chrono::milliseconds> timeout{};

  /// LibTorch's thread count. The default is the one you chose with `OMP_NUM_THREADS`,
  /// `MKL_NUM_THREADS` or `at::set_num_threads`, or else this rank's share of the cores.
  std::optional<int> threads{};

  /// Lets several ranks use one GPU, where there are more ranks than GPUs. Their tensors are then
  /// staged through host memory. `LOCKSTEP_SHARE_GPUS=1` does the same.
  bool share_gpus = false;

  /// The index of this rank's GPU, among those that it sees. The default is its local rank.
  std::optional<int> gpu{};
};

/// All the ranks of a job. Make one at the top of `main`, and keep it until the end.
///
/// Under `lockstep run`, `mpirun`, torchrun or `srun` it joins the other ranks; a lone process is a
/// world of one, and so is a rank's child. Under `mpirun` it starts MPI unless the program has, in
/// which case it needs `MPI_THREAD_MULTIPLE` and leaves `MPI_Finalize` to the program. Its groups
/// refuse calls once it is gone; tensors stay valid, and another `World` may follow.
///
/// Let exceptions out of `main`: the job then ends with their message, once, and its rank.
class LOCKSTEP_API World : public Group {
 public:
  explicit World(const WorldOptions& options = {}, CallSite site = {});
  /// Joins `size` ranks of one machine through `store`, whatever has started them.
  World(const Store& store, int rank, int size, const WorldOptions& options = {},
        CallSite site = {});

  /// Waits for the other ranks to finish, unless an exception is on its way out.
  ~World();

  World(const World&) = delete;
  World& operator=(const World&) = delete;

  /// This process's place among the ranks on its machine, and their number.
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;

  /// This machine's place among the job's machines, and their number.
  [[nodiscard]] int node_index() const;
  [[nodiscard]] int node_count() const;

  /// Seeds LibTorch's generators with a repeatable stream of this rank's own, so that ranks draw
  /// different dropout masks. Rank 0 gets the stream of `torch::manual_seed(seed)`, so a model that
  /// is built next and wrapped in `DataParallel` starts the same at every world size.
  void seed_per_rank(std::uint64_t seed) const;

  /// Collective. Where the time of the newest steps went, as `lockstep run --profile` reports it.
  /// Without that option, measuring starts with the first call. It does not wait for the GPU.
  [[nodiscard]] Profile profile(CallSite site = {}) const;

 private:
  explicit World(detail::GroupImpl& world);

  int exceptions_at_start_;
};

}  // namespace lockstep
