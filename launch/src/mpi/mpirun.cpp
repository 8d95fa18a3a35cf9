#include "launch/src/mpi/mpirun.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>
#include <stdexcept>

#include <fmt/format.h>

namespace lockstep::launch {
namespace {

/// The one that belongs to the MPI of this build comes first: another's ranks would not meet.
std::string find_mpirun() {
  if (std::string_view(LOCKSTEP_MPIRUN).empty())
    throw std::runtime_error(
        "this build of Lockstep has no MPI, which several hosts and --mpirun need. Build it with "
        "Open MPI.");
  for (const char* candidate : {LOCKSTEP_MPIRUN, "mpirun"}) {
    if (const auto found = find_program(candidate)) return *found;
  }
  throw std::runtime_error(
      "cannot find mpirun. Install Open MPI, or put its bin folder on the PATH.");
}

bool is_open_mpi_4(const std::string& mpirun) {
  return std::filesystem::canonical(mpirun).filename() == "orterun";
}

std::set<std::string> travelling_variables(const Arguments& chosen) {
  constexpr std::array kStarts{
      "CUBLAS_",          "CUDNN_", "GLOO_",     "LD_LIBRARY_PATH=", "LOCKSTEP_",
      "MKL_NUM_THREADS=", "NCCL_",  "OMPI_MCA_", "OMP_NUM_THREADS=", "PATH=",
      "PYTORCH_",         "TORCH_", "UCX_"};
  std::set<std::string> names(chosen.begin(), chosen.end());
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (std::ranges::any_of(kStarts, [&](auto start) { return text.starts_with(start); })) {
      names.emplace(text.substr(0, text.find('=')));
    }
  }
  return names;
}

}  // namespace

bool has_mpi() {
  return !std::string_view(LOCKSTEP_MPIRUN).empty() &&
         (find_program(LOCKSTEP_MPIRUN) || find_program("mpirun"));
}

Arguments mpirun_command(const Placement& placement, const Arguments& program,
                         const Arguments& variables) {
  std::string hosts;
  for (const Host& host : placement) {
    hosts += fmt::format("{}{}:{}", hosts.empty() ? "" : ",", host.name, host.ranks);
  }
  Arguments command{find_mpirun(), "-n", std::to_string(count_ranks(placement)), "--host", hosts};
  const auto add = [&](const Arguments& words) {
    command.insert(command.end(), words.begin(), words.end());
  };
  // By default mpirun pins each of two ranks to one core, and pauses twice before it ends a job.
  add({"--map-by", "slot", "--bind-to", "none", "--mca", "odls_base_sigkill_timeout", "0"});
  // Those of protocol.h, and those that a job's programs get.
  add({"--mca", "ess_base_forward_signals", "SIGALRM,SIGVTALRM,SIGABRT,SIGCONT,SIGUSR1,SIGUSR2"});
  // Version 4 announces each signal that it passes on. Version 5 holds back a progress bar.
  add(is_open_mpi_4(command.front()) ? Arguments{"--quiet"} : Arguments{"--output", ":raw"});
  if (geteuid() == 0) add({"--allow-run-as-root"});
  if (!is_local(placement)) {
    for (const std::string& name : travelling_variables(variables)) add({"-x", name});
  }
  add(program);
  return command;
}

}  // namespace lockstep::launch
