#include "launch/src/run.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include <fmt/format.h>

#include "comm/src/plan/link_plan.h"

namespace lockstep::launch {
namespace {

using namespace detail;

/// A `World` would do this itself, but any other program that uses NCCL needs it done.
void export_link_plan(const Inventory& inventory, const std::vector<std::string>& uuids) {
  const LinkPlan plan = plan_links(inventory, uuids);
  if (!plan.note.empty()) fmt::print(stderr, "lockstep: {}\n", plan.note);
  export_settings({{"LOCKSTEP_PLAN_EXPLAINED", "1"}});
  export_settings(without(settings_for(plan.rung, inventory.has_infiniband, /*is_one_node=*/true),
                          user_settings()));
}

}  // namespace

void run(const RunOptions& options) {
  const Inventory inventory = take_inventory();
  std::vector<std::string> gpus = visible_gpus(inventory);
  const int ranks = options.ranks > 0 ? options.ranks : std::max(1, static_cast<int>(gpus.size()));
  if (std::ssize(gpus) > ranks && has_known_numbering(inventory)) gpus.resize(ranks);
  if (gpus.size() > 1) export_link_plan(inventory, gpus);

  if (options.share_gpus) export_settings({{"LOCKSTEP_SHARE_GPUS", "1"}});
  if (isatty(STDERR_FILENO) != 0) export_settings({{"LOCKSTEP_TERMINAL", "1"}});
  replace_process(mpirun_command(ranks, options.program));
}

}  // namespace lockstep::launch
