#include <cstdlib>

#include <ATen/Context.h>
#include <fmt/format.h>

#include <lockstep/world.h>

#include "comm/internal/errors.h"
#include "comm/internal/hash.h"
#include "comm/internal/streams.h"
#include "comm/src/bootstrap/mpi/session.h"
#include "comm/src/diagnostics/fatal_error.h"
#include "comm/src/diagnostics/timeline.h"
#include "comm/src/world_start.h"

namespace lockstep {
namespace {

using namespace detail;

std::vector<std::shared_ptr<GroupImpl>> live_groups(Job& job) {
  const std::scoped_lock lock(job.groups_mutex);
  std::vector<std::shared_ptr<GroupImpl>> groups;
  for (const auto& known : job.groups) {
    if (auto group = known.lock()) groups.push_back(std::move(group));
  }
  return groups;
}

/// Whether every rank has come to its end as well, or need not.
bool finish_together(GroupImpl& world) {
  const bool ends_apart = world.job().diagnostics.hang_detector.ranks_end_apart;
  try {
    for (const auto& group : live_groups(world.job())) {
      group->worker().drain();
      const auto& failure = group->waiter().failure();
      if (!failure || ends_apart) continue;
      throw_error<CommunicationError>(
          {.kind = failure->kind,
           .cause = fmt::format(
               "rank {} ends after one of its groups has failed, so the job fails too:\n{}",
               world.rank(), summary_of(*failure))});
    }
    // Closing a link on stuck work would hang out of the watchdog's reach.
    world.queue().synchronize();
    if (Timeline* const measured = timeline) measured->catch_up();
    if (ends_apart) return true;
    CollectiveCall end{.operation = "the end of the World",
                       .site = {},
                       .header = {.flags = CheckHeader::finished}};
    world.check(end);
    return true;
  } catch (const std::exception& error) {
    print_fatal_error(error);
    fail_at_exit();
    return false;
  }
}

/// The same during `exit`, which has destroyed this thread's state in LibTorch. Gloo copies that.
bool finish_on_another_thread(GroupImpl& world) {
  bool together = false;
  std::jthread([&] {
    use_on_this_thread(world.device());
    together = finish_together(world);
  }).join();
  return together;
}

/// Without `finish`, the other ranks are not waited for.
void end_world(GroupImpl& world, bool (*finish)(GroupImpl&)) {
  if (world.waiter().closed() || !world.job().diagnostics.process.is_this_one()) return;
  const bool together = finish != nullptr && finish(world);
  for (const auto& group : live_groups(world.job())) group->close();
  world.job().joins = {};
  HangDetector& detector = world.job().diagnostics.hang_detector;
  if (detector.ranks_end_apart) detector.last_calls().leave();
  world.queue().close(together);
  world.bootstrap().close();
  if (world.job().uses_mpi) leave_mpi(together || world.size() == 1);
}

/// `exit(0)` destroys no `World`, but means what returning from `main` does.
void end_at_exit(const std::weak_ptr<GroupImpl>& world) {
  at_own_exit([world](int status) {
    if (const auto open = world.lock())
      status == 0 ? end_world(*open, finish_on_another_thread)
                  : open->queue().close(/*together=*/false);
  });
}

}  // namespace

World::World(const WorldOptions& options, CallSite site)
    : World(*start_world(std::nullopt, options, std::move(site))) {}

World::World(const Store& store, int rank, int size, const WorldOptions& options, CallSite site)
    : World(*start_world(GivenStore{store, rank, size}, options, std::move(site))) {}

World::World(GroupImpl& world)
    : Group(GroupAccess::wrap(world.share())), exceptions_at_start_(std::uncaught_exceptions()) {
  if (size() == 1) return;
  world.job().register_exit_hook = [weak = std::weak_ptr(world.share())] { end_at_exit(weak); };
  world.job().register_exit_hook();
}

World::~World() {
  end_world(GroupAccess::state(*this),
            std::uncaught_exceptions() == exceptions_at_start_ ? finish_together : nullptr);
}

int World::local_rank() const {
  return node().rank();
}

int World::local_size() const {
  return node().size();
}

int World::node_index() const {
  return GroupAccess::state(*this).job().network.node_of[rank()];
}

int World::node_count() const {
  return std::ranges::max(GroupAccess::state(*this).job().network.node_of) + 1;
}

void World::seed_per_rank(std::uint64_t seed) const {
  // An odd step keeps the low 32 bits apart, which are all that the CPU generator reads. A large
  // one keeps rank 1 of one seed from being rank 0 of the next.
  at::manual_seed(seed + kGoldenStep * static_cast<std::uint64_t>(rank()));
}

}  // namespace lockstep
