#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// This folder decides how ranks will share a machine, without touching a GPU. It does not depend on
// LibTorch, so that the launcher can use it too.

namespace lockstep::detail {

/// What the driver says of the path between two GPUs. It may be wrong about P2P.
enum class PeerPath { none, p2p, nvlink };

struct Gpu {
  std::string uuid;
  std::string name;
  std::uint64_t memory_bytes = 0;
  /// The major number of its compute capability.
  int generation = 0;
  bool is_data_centre = false;
  /// The path to each GPU of the inventory.
  std::vector<PeerPath> paths{};
  /// The cores of its NUMA node; empty if unknown.
  std::vector<int> near_cores{};
};

/// What one machine has.
struct Inventory {
  /// Empty if there is no NVIDIA driver.
  std::string driver;
  /// The newest CUDA that the driver runs, as in 12060 for 12.6.
  int driver_cuda = 0;
  /// As in 22903 for 2.29.3; 0 if unknown.
  int nccl = 0;
  std::vector<Gpu> gpus;
  bool has_infiniband = false;
  std::uint64_t free_shm_bytes = 0;
  /// Docker blocks `get_mempolicy` by default.
  bool has_numa_calls = false;

  /// The position of a GPU in `gpus`, or -1.
  [[nodiscard]] int find(const std::string& uuid) const;
  /// `none` also for a GPU that is not in `gpus`.
  [[nodiscard]] PeerPath path(const std::string& from, const std::string& to) const;
};

/// NVML takes some seconds on a large machine whose GPUs are idle.
inline constexpr std::chrono::seconds kNvmlDeadline(30);

/// Asks NVML, which is loaded now if it is there, and reads `sys` and `dev/shm` under `root`.
/// Throws if NVML has not answered by the deadline, as on a wedged card.
Inventory take_inventory(const std::filesystem::path& root = "/",
                         std::chrono::duration<double> deadline = kNvmlDeadline);

/// Whether the user has set `CUDA_VISIBLE_DEVICES` to nothing.
bool gpus_are_hidden();

/// Whether CUDA numbers the GPUs as NVML does, in bus order. It puts the fastest card first, unless
/// it is told otherwise.
bool has_known_numbering(const Inventory& inventory);

/// The UUIDs of the GPUs that `CUDA_VISIBLE_DEVICES` leaves, in its order; all of them, if it goes
/// by a numbering that only CUDA knows. A MIG instance counts as a GPU that NVML does not describe.
std::vector<std::string> visible_gpus(const Inventory& inventory);

/// How many GPUs `CUDA_VISIBLE_DEVICES` leaves, which is known under any numbering.
int count_visible_gpus(const Inventory& inventory);

/// "2.29.3".
std::string describe_nccl(int version);

}  // namespace lockstep::detail
