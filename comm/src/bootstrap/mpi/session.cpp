#include "comm/src/bootstrap/mpi/session.h"

#include <cstdlib>
#include <string>
#include <string_view>

#include <fmt/format.h>

#include "comm/src/bootstrap/agent_signals.h"
#include "comm/src/bootstrap/mpi/mpi_mailbox.h"
#include "comm/src/topology/ladder.h"

namespace lockstep::detail {
namespace {

int open_worlds = 0;

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

/// At exit rather than with the World, since MPI cannot start twice and a program may make another.
void finalize() {
  if (open_worlds == 0 && !is_finalized()) MPI_Finalize();
}

bool has_launcher() {
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || std::getenv("PMIX_RANK") != nullptr;
}

/// Ranks on one machine need no network. Probing for one is most of MPI's start-up time, and tends
/// to print errors that mean nothing.
void skip_network_on_one_machine() {
  const char* all = std::getenv("OMPI_COMM_WORLD_SIZE");
  const char* local = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (all == nullptr || local == nullptr || std::string_view(all) != local) return;
  export_settings({{"OMPI_MCA_pml", "ob1"}, {"OMPI_MCA_btl", "self,vader"}});
}

/// Another launcher's copies of a program would each become a world of one, and train apart.
void refuse_foreign_launcher() {
  const bool by_mpirun = std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;
  for (const std::string name : {"WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    // Each task of a scheduler may well start a job of its own.
    if (by_mpirun && name != "WORLD_SIZE") continue;
    const char* value = std::getenv(name.c_str());
    if (value == nullptr || std::strtol(value, nullptr, 10) <= 1) continue;
    throw_locally(
        "World",
        fmt::format(
            "{0}={1} announces {1} ranks, but this process is alone: Open MPI did not "
            "start it. Start it with `lockstep run -n {1} PROGRAM`, Open MPI's `mpirun` or `srun "
            "--mpi=pmix`, or unset {0} to run one rank.",
            name, value));
  }
}

void require_thread_multiple() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  if (level == MPI_THREAD_MULTIPLE) return;
  const std::string_view name = level == MPI_THREAD_SINGLE     ? "SINGLE"
                                : level == MPI_THREAD_FUNNELED ? "FUNNELED"
                                                               : "SERIALIZED";
  throw_locally("World",
                fmt::format("expected MPI at MPI_THREAD_MULTIPLE, got MPI_THREAD_{}. Start "
                            "MPI with MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, "
                            "&provided), or leave starting "
                            "it to World.",
                            name));
}

Bootstrap all_ranks() {
  if (is_finalized()) {
    throw_locally("World", "MPI has been finalised. Call MPI_Finalize after the World is gone.");
  }
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized == 0) {
    if (!has_launcher()) return Bootstrap();
    skip_network_on_one_machine();
    signal_agent(kJoiningSignal);
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
    std::atexit(finalize);
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &process_rank);
  require_thread_multiple();
  int size = 0;
  MPI_Comm_size(mpi_parent(), &size);
  return Bootstrap(process_rank, size, std::make_unique<MpiMailbox>());
}

}  // namespace

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return {text.data(), std::strcspn(text.data(), ",")};
}

Bootstrap join_job() {
  Bootstrap ranks = all_ranks();
  if (ranks.size() == 1) refuse_foreign_launcher();
  ++open_worlds;
  return ranks;
}

void leave_job(bool together) {
  if (together) --open_worlds;
}

}  // namespace lockstep::detail
