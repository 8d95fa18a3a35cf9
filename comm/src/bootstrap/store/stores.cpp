#include "comm/src/bootstrap/store/stores.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "comm/internal/errors.h"
#include "comm/internal/files.h"
#include "comm/internal/launcher/agent_signals.h"
#include "comm/internal/launcher/cores.h"
#include "comm/internal/launcher/variables.h"
#include "comm/src/bootstrap/store/shm_mailbox.h"
#include "comm/src/bootstrap/store/store_mailbox.h"

namespace lockstep::detail {
namespace {

[[noreturn]] void refuse_several_machines() {
  throw_locally(
      "World",
      "expected all ranks on one machine, since MPI did not start them, got several. Start it with "
      "`lockstep run --hosts`, `mpirun` or `srun --mpi=pmix`, in a build that has MPI.");
}

[[noreturn]] void refuse_separate_memory() {
  throw_locally(
      "World",
      "expected ranks that can share memory, since MPI did not start them, got some that cannot. "
      "Run them in one container, as one user, or start them with `lockstep run --mpirun`.");
}

/// c10d's stores are never destroyed: a file's would remove it under the next `World`, and a server
/// would wait for its thread in a forked child too.
template <class Kind, class... Arguments>
Store lasting_store(const Arguments&... arguments) {
  auto store = c10::make_intrusive<Kind>(arguments...);
  return static_cast<c10d::Store*>(store.release());
}

/// c10d's server would listen on every address. Unset if the port is taken, perhaps by a server of
/// this very process, which c10d then shares.
std::optional<int> bind_to_loopback(std::uint16_t port) {
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  if (bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      listen(listener, SOMAXCONN) == 0)
    return listener;
  close(listener);
  return std::nullopt;
}

Rendezvous by_tcp(int rank) {
  const std::string host = variable("MASTER_ADDR");
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(std::stoi(variable("MASTER_PORT")));
  options.isServer = rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.multiTenant = true;
  options.timeout = std::chrono::days(1);  // The deadline is the caller's.
  const auto connect = [host, options]() mutable {
    const bool is_loopback = host == "localhost" || host == "127.0.0.1";
    if (options.isServer && is_loopback) options.masterListenFd = bind_to_loopback(options.port);
    return lasting_store<c10d::TCPStore>(host, options);
  };
  // torchrun's store outlives a restart.
  return {connect, variable("TORCHELASTIC_RESTART_COUNT")};
}

std::function<Store()> by_file(const std::string& path) {
  return [path] { return lasting_store<c10d::FileStore>(path, /*numWorkers=*/-1); };
}

/// `srun` offers no store, but a step's tasks on one node can agree on the name of a file.
Rendezvous by_slurm_step() {
  if (const std::string nodes = variable("SLURM_STEP_NUM_NODES"); !nodes.empty() && nodes != "1")
    refuse_several_machines();
  const fs::path folder = fs::temp_directory_path() / fmt::format("lockstep-{}", getuid());
  struct stat status{};
  mkdir(folder.c_str(), 0700);
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != getuid()) {
    throw_locally("World", fmt::format("expected '{}' to be a folder of this user's, got something "
                                       "else. Set TMPDIR to another folder.",
                                       folder.string()));
  }
  const std::string file =
      folder / fmt::format("step-{}.{}-{}", variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"),
                           variable("SLURM_SRUN_COMM_PORT"));
  return {.connect = by_file(file), .scratch_file = file};
}

}  // namespace

Rendezvous Rendezvous::of(const LauncherInfo& info) {
  if (info.kind == LauncherInfo::Kind::slurm) return by_slurm_step();
  if (info.kind != LauncherInfo::Kind::lockstep) return by_tcp(info.rank);
  const std::string offer = variable(kStoreVariable);
  const std::string file = offer.substr(offer.find(' ') + 1);
  if (access(file.c_str(), R_OK | W_OK) != 0) refuse_separate_memory();
  return {.connect = by_file(file), .is_launchers = true};
}

Bootstrap join_by_store(const Rendezvous& rendezvous, int rank, int size,
                        const Bootstrap::Deadline& deadline, bool may_span_machines) {
  Bootstrap by_store(rank, size, make_store_mailbox(rendezvous.connect, rendezvous.prefix, rank));
  by_store.set_deadline(deadline);
  if (std::ranges::count(by_store.all_gather(machine_key()), machine_key()) < size) {
    if (!may_span_machines) refuse_several_machines();
    return by_store;
  }
  std::unique_ptr<Mailbox> mailbox = ShmMailbox::create(by_store);
  if (!mailbox) {
    if (rendezvous.is_launchers) ask_for_mpirun();
    refuse_separate_memory();
  }
  const Bootstrap ranks(rank, size, std::move(mailbox));
  ranks.set_deadline(deadline);
  std::ignore = ranks.all_gather(rank);
  if (rank == 0 && !rendezvous.scratch_file.empty()) unlink(rendezvous.scratch_file.c_str());
  return ranks;
}

}  // namespace lockstep::detail
