#include "comm/src/world_start.h"

#include <cmath>
#include <map>

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/launcher/agent_signals.h"
#include "comm/internal/launcher/cores.h"
#include "comm/internal/text.h"
#include "comm/src/backends/c10d/gloo.h"
#include "comm/src/bootstrap/mpi/session.h"
#include "comm/src/bootstrap/store/stores.h"
#include "comm/src/diagnostics/fatal_error.h"
#include "comm/src/diagnostics/startup_timer.h"

namespace lockstep::detail {
namespace {

using std::chrono::milliseconds;

/// LibTorch cannot say whether its thread count was chosen, so note it before `main` can.
const int threads_at_load = at::get_num_threads();

void set_threads(CollectiveCall& call, std::optional<int> wanted, double share) {
  const bool chosen = std::getenv("OMP_NUM_THREADS") != nullptr ||
                      std::getenv("MKL_NUM_THREADS") != nullptr ||
                      at::get_num_threads() != threads_at_load;
  if (wanted && *wanted < 1) {
    call.set_error(
        fmt::format("expected at least 1 thread, got {}. Correct the option `threads`.", *wanted));
  } else if (wanted || !chosen) {
    at::set_num_threads(wanted.value_or(std::max(1, static_cast<int>(share))));
  } else if (const char* count = std::getenv("OMP_NUM_THREADS");
             count != nullptr && std::getenv("MKL_NUM_THREADS") == nullptr &&
             at::get_num_threads() == threads_at_load) {
    // With MKL, LibTorch would cut the user's count down to the number of physical cores.
    at::set_num_threads(std::max(1, static_cast<int>(std::strtol(count, nullptr, 10))));
  }
}

/// Unset if the user has chosen none.
std::optional<milliseconds> timeout_for(CollectiveCall& call, const WorldOptions& options) {
  constexpr double kLongestSeconds = 1e9;
  if (options.timeout) {
    if (options.timeout->count() > 0) return options.timeout;
    call.set_error(
        fmt::format("expected a positive timeout, got {} ms. Correct the option `timeout`.",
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
  return std::nullopt;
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

/// Collective. Returns all the ranks, and whether MPI has joined them.
std::pair<Bootstrap, bool> find_ranks(const std::optional<GivenStore>& given,
                                      std::optional<milliseconds> timeout, const CallSite& site) {
  using enum LauncherInfo::Kind;
  const auto join = [&](const Rendezvous& rendezvous, int rank, int size,
                        const std::string& remedy_if_alone) {
    return std::pair(
        join_by_store(rendezvous, rank, size, startup_deadline(timeout, site, remedy_if_alone),
                      /*may_span_machines=*/make_gloo != nullptr),
        false);
  };
  if (given) {
    if (given->rank < 0 || given->rank >= given->size)
      throw_locally(
          "World",
          fmt::format("expected a rank from 0 to below the size, got {} of {}. Correct them.",
                      given->rank, given->size));
    process_rank = given->rank;
    if (given->size == 1) return {Bootstrap(), false};
    // torchrun's store outlives a restart.
    const std::string prefix = "given" + variable("TORCHELASTIC_RESTART_COUNT");
    return join({[store = given->store] { return store; }, prefix}, given->rank, given->size,
                LauncherInfo::was_started_by_launcher(given->size)
                    ? ""
                    : "Start every rank that was announced.");
  }
  const LauncherInfo launcher = LauncherInfo::claim();
  if (launcher.is_child_of_rank) return {Bootstrap(), false};
  signal_agent(kJoiningSignal);
  if (launcher.kind == mpi || mpi_world_size() > (launcher.kind == none ? 0 : 1)) {
    const Bootstrap::Deadline deadline = startup_deadline(timeout, site);
    std::jthread timer = enforce_on_thread(deadline);
    const Bootstrap ranks = join_by_mpi();
    timer = {};
    process_rank = ranks.rank();
    ranks.set_deadline(deadline);
    return {ranks, true};
  }
  if (launcher.kind == none) return {Bootstrap(), false};
  if (mpi_world_size() == 1 && launcher.kind == LauncherInfo::Kind::lockstep) ask_for_mpirun();
  if (mpi_world_size() == 1 && launcher.rank == 0) {
    notify(
        fmt::format("the program's own MPI has one rank, while the job has {}. If it makes MPI "
                    "calls, start it with `lockstep run --mpirun`.",
                    launcher.size));
  }
  return join(Rendezvous::of(launcher), launcher.rank, launcher.size,
              launcher.kind != by_hand ? "" : remedy_for_being_alone("WORLD_SIZE", launcher.size));
}

std::shared_ptr<GroupImpl> make_world(const Bootstrap& ranks, bool by_mpi, milliseconds timeout,
                                      const WorldOptions& options, CollectiveCall& call) {
  std::vector<std::uint64_t> keys = ranks.all_gather(machine_key());
  const Bootstrap machine =
      ranks.subgroup("machine", [&](int rank) { return keys[rank] == keys[ranks.rank()]; });
  share_fatal_errors(machine);
  const auto job = std::make_shared<Job>(ranks, machine);
  job->uses_mpi = by_mpi;
  for (int rank = 0; rank < ranks.size(); ++rank)
    keys[rank] += current_platform()->partition_of(rank);
  job->network = {number_nodes(keys), current_platform()->may_share_memory(), nullptr};
  if (by_mpi) {
    job->network.between_nodes = mpi_connector();
  } else if (machine.size() < ranks.size()) {
    job->network.between_nodes = connect_by_gloo;
  }

  const cpu_set_t cores = allowed_cores();
  const double share = core_share(cores, machine.all_gather(cores), cpu_quota());
  set_threads(call, options.threads, share);
  job->diagnostics.timeouts.timeout = timeout;
  job->diagnostics.timeouts.may_spin = share >= 1;

  auto world = GroupImpl::create(job, ranks);
  // Later exchanges follow a check, so all their ranks are there.
  ranks.set_deadline([timeout](Duration waited) {
    if (waited < std::max<Duration>(timeout, std::chrono::seconds(10))) return;
    throw_error<CommunicationError>(
        {Error::Kind::timeout,
         {process_rank},
         "the setting up of a group",
         "a rank stopped answering. Look for one that is frozen, or cut off."});
  });
  return world;
}

}  // namespace

std::shared_ptr<GroupImpl> start_world(const std::optional<GivenStore>& given,
                                       const WorldOptions& options, CallSite site) {
  report_uncaught_exceptions();
  CollectiveCall call{.operation = "World", .site = std::move(site)};
  const std::optional<milliseconds> timeout = timeout_for(call, options);
  const auto [ranks, by_mpi] = find_ranks(given, timeout, call.site);
  auto world = make_world(ranks, by_mpi, timeout.value_or(kDefaultTimeout), options, call);
  try {
    world->check(call);
    set_up_devices(*world, call, options);
    start_profile_if_asked(*world);
  } catch (const Error&) {
    if (by_mpi) leave_mpi(/*together=*/!world->waiter().failure());
    throw;
  }
  return world;
}

}  // namespace lockstep::detail
