#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "comm/internal/launcher/link_plan.h"
#include "comm/internal/text.h"
#include "comm/src/world_start.h"

namespace lockstep::detail {
namespace {

bool is_set(const char* name) {
  return !variable(name).empty() && variable(name) != "0";
}

/// Collective. The UUIDs of the GPUs that a node's ranks have taken.
std::vector<std::string> gather_uuids(const GroupImpl& node, const std::string& own) {
  std::array<char, 64> text{};
  own.copy(text.data(), text.size() - 1);
  std::vector<std::string> uuids;
  for (const auto& uuid : node.bootstrap().all_gather(text)) {
    if (uuid[0] != '\0') uuids.emplace_back(uuid.data());
  }
  return uuids;
}

struct NodePlan {
  LinkMode mode = LinkMode::direct;
  bool has_infiniband = true;
  std::optional<std::int64_t> staging_from{};
};

NodePlan plan_node(CollectiveCall& call, const std::vector<std::string>& uuids, bool is_shared) {
  try {
    const Inventory inventory = take_inventory();
    // NCCL refuses two ranks on one GPU.
    if (is_shared)
      return {forced_link_mode().value_or(LinkMode::staging), inventory.has_infiniband};
    const LinkPlan plan = plan_links(inventory, uuids);
    if (!plan.note.empty() && !is_set("LOCKSTEP_PLAN_EXPLAINED")) notify(plan.note);
    return {plan.mode, inventory.has_infiniband, plan.staging_from};
  } catch (const std::exception& error) {
    call.set_error(error.what());
    return {};
  }
}

}  // namespace

void set_up_devices(GroupImpl& world, CollectiveCall call, const WorldOptions& options) {
  Job& job = world.job();
  GroupImpl& node = *world.node();

  // The platform has applied CUDA_VISIBLE_DEVICES. A scheduler may show each rank just its own GPU,
  // so only the UUIDs tell whether ranks would share one.
  const std::vector<std::string> visible = current_platform()->device_uuids();
  const int count = static_cast<int>(visible.size());
  int index = node.rank() % std::max(count, 1);
  if (options.gpu && (*options.gpu < 0 || *options.gpu >= count)) {
    call.set_error(
        fmt::format("expected the index of one of the {} GPUs that this rank sees, got "
                    "{}. Correct the option `gpu`.",
                    count, *options.gpu));
  } else {
    index = options.gpu.value_or(index);
  }
  const std::vector<std::string> taken = gather_uuids(node, visible.empty() ? "" : visible[index]);
  const std::size_t distinct = std::set(taken.begin(), taken.end()).size();
  const bool is_shared = distinct < taken.size();
  if (is_shared && !options.share_gpus && !is_set("LOCKSTEP_SHARE_GPUS")) {
    call.set_error(
        fmt::format("expected a GPU for each of this machine's {} ranks, got {}. Start fewer "
                    "ranks, or let them "
                    "share with `lockstep run --share-gpus` or the option `share_gpus`, or run on "
                    "the CPU with "
                    "CUDA_VISIBLE_DEVICES set to nothing.",
                    taken.size(), distinct));
  }
  if (taken.empty() && !gpus_are_hidden() && current_platform()->supports_devices() &&
      world.rank() == 0 && !is_set("LOCKSTEP_PLAN_EXPLAINED")) {
    notify("found no GPU; running on the CPU.");
  }

  // One rank plans for its node, and the job takes the most cautious plan.
  const bool plans = node.rank() == 0 && !taken.empty() && world.size() > 1;
  const NodePlan own = plans ? plan_node(call, taken, is_shared) : NodePlan{};
  world.check(call);
  const std::vector<NodePlan> all = world.bootstrap().all_gather(own);
  const LinkMode mode = std::ranges::max(all, {}, &NodePlan::mode).mode;
  const bool has_infiniband = std::ranges::all_of(all, &NodePlan::has_infiniband);
  if (visible.empty()) return;

  job.device = current_platform()->activate(index);
  job.uses_nccl = mode != LinkMode::staging;
  job.staging_from = all[node.members().front()].staging_from;
  if (!job.uses_nccl || world.size() == 1) return;
  const bool is_one_node = node.size() == world.size();
  export_settings(without_users(settings_for(mode, has_infiniband)), /*overwrite=*/true);
  // NCCL's ranks find each other over sockets, which only other machines need to reach.
  if (is_one_node) job.nccl_start = without_users({{"NCCL_SOCKET_IFNAME", "lo"}});
}

}  // namespace lockstep::detail
