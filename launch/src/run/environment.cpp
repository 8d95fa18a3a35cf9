#include "launch/src/run/environment.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <ranges>
#include <set>
#include <tuple>

#include <fmt/format.h>

#include "comm/internal/launcher/agent_signals.h"
#include "comm/internal/launcher/link_plan.h"

namespace lockstep::launch {

using namespace detail;

RankInfo rank_info_of(int rank, const Placement& placement) {
  RankInfo info{.rank = rank, .local_rank = rank};
  while (info.local_rank >= placement.at(info.node).ranks)
    info.local_rank -= placement[info.node++].ranks;
  info.local_size = placement[info.node].ranks;
  return info;
}

void forget_outer_launcher() {
  for (const char* name : {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE",
                           "OMPI_COMM_WORLD_SIZE", "PMIX_RANK", kStoreVariable})
    unsetenv(name);
}

namespace {

/// The variables that torchrun sets, and those that lead to the ranks' store.
Settings rank_variables(const LaunchSpec& spec, const RankInfo& info) {
  using std::to_string;
  Settings variables{{"RANK", to_string(info.rank)},
                     {"LOCAL_RANK", to_string(info.local_rank)},
                     {"GROUP_RANK", to_string(info.node)},
                     {"WORLD_SIZE", to_string(count_ranks(spec.placement))},
                     {"LOCAL_WORLD_SIZE", to_string(info.local_size)},
                     {"GROUP_WORLD_SIZE", to_string(spec.placement.size())},
                     {"MASTER_ADDR", spec.master_address},
                     {"MASTER_PORT", to_string(spec.master_port)},
                     {"TORCHELASTIC_RESTART_COUNT", to_string(spec.restarts)}};
  if (spec.store_file.empty()) return variables;
  variables[kStoreVariable] = fmt::format("{} {}", count_ranks(spec.placement), spec.store_file);
  variables["LOCKSTEP_RANK"] = to_string(info.rank);
  return variables;
}

}  // namespace

Inventory inventory_for_job(double timeout_seconds) {
  if (detail::gpus_are_hidden()) return {};
  return timeout_seconds > 0 ? take_inventory("/", std::chrono::duration<double>(timeout_seconds))
                             : take_inventory();
}

Settings link_variables(const Inventory& inventory, int local_size, bool is_one_node,
                        bool explains) {
  std::vector<std::string> gpus = visible_gpus(inventory);
  if (std::ssize(gpus) > local_size && has_known_numbering(inventory)) gpus.resize(local_size);
  if (gpus.size() < (is_one_node ? 2 : 1)) return {};
  const LinkPlan plan = plan_links(inventory, gpus);
  if (explains && !plan.note.empty()) {
    fmt::print(stderr, "lockstep: {}{}\n", plan.note,
               std::ssize(gpus) <= local_size
                   ? ""
                   : " The plan is for all GPUs, since CUDA numbers unlike ones in its own way. To "
                     "plan for the job's alone, export CUDA_DEVICE_ORDER=PCI_BUS_ID.");
  }
  Settings settings = without_users(settings_for(plan.mode, inventory.has_infiniband));
  settings["LOCKSTEP_PLAN_EXPLAINED"] = "1";
  return settings;
}

std::vector<int> share_of(const std::vector<int>& cores, const RankInfo& info) {
  const std::ptrdiff_t count = std::ssize(cores);
  if (count < info.local_size) return cores;
  return {cores.begin() + count * info.local_rank / info.local_size,
          cores.begin() + count * (info.local_rank + 1) / info.local_size};
}

std::vector<int> cores_for(const std::vector<int>& cores, const RankInfo& info,
                           const Inventory& inventory) {
  const std::vector<std::string> gpus = visible_gpus(inventory);
  if (gpus.empty() || !has_known_numbering(inventory)) return share_of(cores, info);
  std::vector<std::vector<int>> near(info.local_size, cores);
  for (int rank = 0; rank < info.local_size; ++rank) {
    const int gpu = inventory.find(gpus[rank % gpus.size()]);
    std::erase_if(near[rank], [&](int core) {
      return gpu < 0 || !std::ranges::binary_search(inventory.gpus[gpu].near_cores, core);
    });
  }
  const auto is_crowded = [&](const std::vector<int>& node) {
    return std::ranges::count(near, node) > std::ssize(node);
  };
  if (std::ranges::any_of(near, is_crowded)) return share_of(cores, info);
  const auto own = near.begin() + info.local_rank;
  return share_of(*own, {.local_rank = static_cast<int>(std::count(near.begin(), own, *own)),
                         .local_size = static_cast<int>(std::ranges::count(near, *own))});
}

std::vector<int> cores_in_order() {
  const auto read = [](int core, std::string_view property) {
    int value = 0;
    std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", core, property)) >>
        value;
    return value;
  };
  const cpu_set_t allowed = allowed_cores();
  std::set<std::tuple<int, int, int>> places;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    places.emplace(read(core, "physical_package_id"), read(core, "thread_siblings_list"), core);
  }
  const auto cores = std::views::elements<2>(places);
  return {cores.begin(), cores.end()};
}

int threads_for(const std::vector<int>& cores, const std::vector<int>& share,
                const RankInfo& info) {
  if (std::ssize(cores) < info.local_size) return 1;
  const auto count = static_cast<int>(share.size());
  const std::optional<double> quota = cpu_quota();
  return quota ? std::clamp(static_cast<int>(*quota / info.local_size), 1, count) : count;
}

void prepare_rank(const LaunchSpec& spec, const RankInfo& info) {
  export_settings(rank_variables(spec, info), /*overwrite=*/true);
  const Inventory inventory = inventory_for_job(0);
  if (!is_local(spec.placement)) {
    export_settings(link_variables(inventory, info.local_size, spec.placement.size() == 1,
                                   info.local_rank == 0),
                    /*overwrite=*/true);
  }
  // CUDA shows a process only one MIG instance, so each rank needs its own as the first.
  if (const auto gpus = visible_gpus(inventory); !gpus.empty() && gpus[0].starts_with("MIG-"))
    setenv("CUDA_VISIBLE_DEVICES", gpus[info.local_rank % gpus.size()].c_str(), /*overwrite=*/1);

  // Where MPI links UCX, its hooks take each process 0.4 s to install, and only networks need them.
  if (spec.placement.size() == 1) export_settings({{"UCX_MEM_EVENTS", "no"}});

  const std::vector<int> cores = cores_in_order();
  const std::vector<int> share = cores_for(cores, info, inventory);
  export_settings({{"OMP_NUM_THREADS", std::to_string(threads_for(cores, share, info))}});
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int core : share) CPU_SET(core, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);
  if (std::ssize(cores) < info.local_size && spec.store_file.empty())
    export_settings({{"OMPI_MCA_mpi_yield_when_idle", "1"}});
}

}  // namespace lockstep::launch
