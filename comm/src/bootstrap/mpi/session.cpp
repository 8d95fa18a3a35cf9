#include "comm/src/bootstrap/mpi/session.h"

#include <cstring>
#include <string>
#include <string_view>

#include <fmt/format.h>

#include "comm/internal/launcher/variables.h"
#include "comm/internal/owner_process.h"
#include "comm/src/bootstrap/mpi/mpi_mailbox.h"

namespace lockstep::detail {
namespace {

int open_worlds = 0;
bool has_left_together = false;

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

/// At exit rather than with the World, since MPI cannot start twice and a program may make another.
void finalize(int /*status*/) {
  if (open_worlds == 0 && has_left_together && !is_finalized()) MPI_Finalize();
}

/// Ranks on one machine need no network. Probing for one is most of MPI's start-up time, and tends
/// to print errors that mean nothing.
void skip_network_on_one_machine() {
  const std::string all = variable("OMPI_COMM_WORLD_SIZE");
  if (all.empty() || all != variable("OMPI_COMM_WORLD_LOCAL_SIZE")) return;
  export_settings({{"OMPI_MCA_pml", "ob1"}, {"OMPI_MCA_btl", "self,vader"}});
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

}  // namespace

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return {text.data(), std::strcspn(text.data(), ",")};
}

int mpi_world_size() {
  int initialized = 0;
  int size = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0 && !is_finalized()) MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

Bootstrap join_by_mpi() {
  if (is_finalized())
    throw_locally("World", "MPI has been finalised. Call MPI_Finalize after the World is gone.");
  if (mpi_world_size() == 0) {
    skip_network_on_one_machine();
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
    at_own_exit(finalize);
  }
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  require_thread_multiple();
  std::ignore = mpi_parent();
  ++open_worlds;
  return Bootstrap(rank, mpi_world_size(), std::make_unique<MpiMailbox>());
}

void leave_mpi(bool together) {
  --open_worlds;
  has_left_together = together;
}

}  // namespace lockstep::detail
