#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <map>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <lockstep/world.h>

#include "comm/src/backends/mpi/connect.h"
#include "comm/src/bootstrap/mpi/session.h"
#include "comm/src/collectives/group_impl.h"
#include "comm/src/device_setup.h"
#include "comm/src/diagnostics/fatal_error.h"
#include "comm/src/diagnostics/startup_timer.h"
#include "comm/src/topology/cores.h"
#include "comm/src/util/errors.h"
#include "comm/src/util/hash.h"

namespace lockstep {
namespace {

using namespace detail;
using std::chrono::milliseconds;

/// LibTorch cannot say whether its thread count was chosen, so note it before `main` can.
const int threads_at_load = at::get_num_threads();

void set_threads(CollectiveCall& call, std::optional<int> wanted, double share) {
  const bool chosen = std::getenv("OMP_NUM_THREADS") != nullptr ||
                      std::getenv("MKL_NUM_THREADS") != nullptr ||
                      at::get_num_threads() != threads_at_load;
  if (wanted && *wanted < 1) {
    call.set_error(
        fmt::format("expected at least 1 thread, got {}. Correct WorldOptions::threads.", *wanted));
  } else if (wanted || !chosen) {
    at::set_num_threads(wanted.value_or(std::max(1, static_cast<int>(share))));
  } else if (const char* count = std::getenv("OMP_NUM_THREADS");
             count != nullptr && std::getenv("MKL_NUM_THREADS") == nullptr &&
             at::get_num_threads() == threads_at_load) {
    // With MKL, LibTorch would cut the user's count down to the number of physical cores.
    at::set_num_threads(std::max(1, static_cast<int>(std::strtol(count, nullptr, 10))));
  }
}

milliseconds timeout_for(CollectiveCall& call, const WorldOptions& options) {
  constexpr milliseconds kDefault = std::chrono::minutes(10);
  constexpr double kLongestSeconds = 1e9;
  if (options.timeout) {
    if (options.timeout->count() > 0) return *options.timeout;
    call.set_error(
        fmt::format("expected a positive timeout, got {} ms. Correct WorldOptions::timeout.",
                    options.timeout->count()));
  } else if (const char* text = std::getenv("LOCKSTEP_TIMEOUT")) {
    char* end = nullptr;
    const double seconds = std::strtod(text, &end);
    if (*end == '\0' && seconds > 0) {
      return milliseconds(std::llround(std::min(seconds, kLongestSeconds) * 1000));
    }
    call.set_error(fmt::format(
        "expected a positive number of seconds in LOCKSTEP_TIMEOUT, got '{}'. Correct or unset it.",
        text));
  }
  return kDefault;
}

/// Equal for the ranks of one machine.
std::uint64_t machine_key() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  return std::hash<std::string>{}(own_host_name() + boot);
}

/// Numbers the distinct keys in the order of their first ranks.
std::vector<int> number_nodes(const std::vector<std::uint64_t>& keys) {
  std::map<std::uint64_t, int> numbers;
  std::vector<int> node_of;
  node_of.reserve(keys.size());
  for (const std::uint64_t key : keys)
    node_of.push_back(numbers.try_emplace(key, numbers.size()).first->second);
  return node_of;
}

Group start_world(const WorldOptions& options, CallSite site) {
  report_uncaught_exceptions();
  CollectiveCall call{.operation = "World", .site = std::move(site)};
  const milliseconds timeout = timeout_for(call, options);
  const Bootstrap::Deadline deadline = startup_deadline(timeout, call.site);
  std::jthread timer = enforce_on_thread(deadline);
  const Bootstrap ranks = join_job();
  timer.request_stop();
  ranks.set_deadline(deadline);

  std::vector<std::uint64_t> keys = ranks.all_gather(machine_key());
  const Bootstrap machine =
      ranks.subgroup("machine", [&](int rank) { return keys[rank] == keys[ranks.rank()]; });
  share_fatal_errors(machine);
  const auto job = std::make_shared<Job>(ranks, machine);
  for (int rank = 0; rank < ranks.size(); ++rank) keys[rank] += job->platform->partition_of(rank);
  job->network = {number_nodes(keys), job->platform->may_share_memory(), connect_by_mpi};

  const cpu_set_t cores = allowed_cores();
  const double share = core_share(cores, machine.all_gather(cores), cpu_quota());
  set_threads(call, options.threads, share);
  job->diagnostics.timeouts.timeout = timeout;
  job->diagnostics.timeouts.may_spin = share >= 1;

  auto world = GroupImpl::create(job, ranks);
  ranks.set_deadline([timeout](Duration waited) {
    if (waited < std::max<Duration>(timeout, std::chrono::seconds(10))) return;
    throw_error<CommunicationError>(
        {Error::Kind::timeout,
         {process_rank},
         "the setting up of a group",
         "a rank stopped answering. Look for one that is frozen, or cut off."});
  });
  world->check(call);
  set_up_devices(*world, call, options);
  return GroupAccess::wrap(std::move(world));
}

std::vector<std::shared_ptr<GroupImpl>> live_groups(const Job& job) {
  std::vector<std::shared_ptr<GroupImpl>> groups;
  for (const auto& known : job.groups) {
    if (auto group = known.lock()) groups.push_back(std::move(group));
  }
  return groups;
}

/// Whether every rank has come to its end as well.
bool finish_together(GroupImpl& world) {
  try {
    for (const auto& group : live_groups(world.job())) {
      group->worker().drain();
      if (!group->waiter().broken()) continue;
      throw_error<CommunicationError>(
          {.kind = Error::Kind::backend,
           .cause =
               fmt::format("rank {} ends after one of its groups has failed, so the job fails too.",
                           world.rank())});
    }
    // Closing NCCL on a stuck kernel would hang out of the watchdog's reach.
    world.queue().synchronize();
    CollectiveCall end{.operation = "the end of the World",
                       .site = {},
                       .header = {.flags = CheckHeader::finished}};
    world.check(end);
    return true;
  } catch (const std::exception& error) {
    print_fatal_error(error);
    return false;
  }
}

void end_world(GroupImpl& world, bool is_orderly) {
  if (world.waiter().closed()) return;
  const bool together = is_orderly && finish_together(world);
  for (const auto& group : live_groups(world.job())) group->close();
  world.job().joins = {};
  world.queue().close(together);
  leave_job(together || world.size() == 1);
}

/// `exit(0)` destroys no `World`, but means what returning from `main` does.
void end_at_exit(const std::weak_ptr<GroupImpl>& world) {
  struct Hook {
    std::weak_ptr<GroupImpl> world;
    pid_t process = getpid();
  };
  const auto on_exit_with = [](int status, void* argument) {
    const std::unique_ptr<Hook> hook(static_cast<Hook*>(argument));
    const auto open = hook->world.lock();
    if (!open || hook->process != getpid()) return;
    status == 0 ? end_world(*open, /*is_orderly=*/true) : open->queue().close(/*together=*/false);
  };
  on_exit(on_exit_with, new Hook{world});
}

}  // namespace

World::World(const WorldOptions& options, CallSite site)
    : Group(start_world(options, std::move(site))),
      exceptions_at_start_(std::uncaught_exceptions()) {
  if (size() == 1) return;
  GroupImpl& world = GroupAccess::state(*this);
  world.job().register_exit_hook = [weak = world.weak_from_this()] { end_at_exit(weak); };
  world.job().register_exit_hook();
}

World::~World() {
  end_world(GroupAccess::state(*this), std::uncaught_exceptions() == exceptions_at_start_);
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
