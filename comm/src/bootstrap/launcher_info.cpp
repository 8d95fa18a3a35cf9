#include "comm/src/bootstrap/launcher_info.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/launcher/agent_signals.h"
#include "comm/internal/launcher/variables.h"

namespace lockstep::detail {
namespace {

using Kind = LauncherInfo::Kind;

/// Holds the id of the process that is the rank, and the variables that made it one.
constexpr const char* kClaimVariable = "LOCKSTEP_CLAIM";

struct Launcher {
  Kind kind;
  /// The one that shows this launcher to be there, and then those that tell its ranks apart.
  std::array<const char*, 3> variables;
  const char* rank;
  const char* size;

  [[nodiscard]] std::string identity() const {
    std::string text;
    for (const char* name : variables) text += fmt::format("[{}={}]", name, variable(name));
    return text;
  }
};

/// Launchers nest, so those that tend to be started by others come first.
constexpr std::array<Launcher, 7> kLaunchers{{
    {Kind::torchrun, {"TORCHELASTIC_RUN_ID", "MASTER_PORT", "RANK"}, "RANK", "WORLD_SIZE"},
    {Kind::mpi,
     {"OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE", "PMIX_RANK"},
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE"},
    {Kind::mpi,
     {"PMIX_RANK", "PMIX_NAMESPACE", "SLURM_STEP_ID"},
     "PMIX_RANK",
     "SLURM_STEP_NUM_TASKS"},
    {Kind::lockstep,
     {kStoreVariable, "TORCHELASTIC_RESTART_COUNT", "LOCKSTEP_RANK"},
     "LOCKSTEP_RANK",
     kStoreVariable},
    {Kind::by_hand, {"RANK", "WORLD_SIZE", "MASTER_PORT"}, "RANK", "WORLD_SIZE"},
    {Kind::slurm,
     {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_PROCID"},
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS"},
    {Kind::none, {"PMI_SIZE", "PMI_RANK", "PMI_PORT"}, "PMI_RANK", "PMI_SIZE"},
}};

int number_in(const char* name, int otherwise) {
  const std::string text = variable(name);
  std::from_chars(text.data(), text.data() + text.size(), otherwise);
  return otherwise;
}

[[noreturn]] void refuse(const char* name, std::string_view reason) {
  const int size = number_in(name, 1);
  throw_locally("World", fmt::format("{0}={1} announces {1} ranks, but {2}. {3}", name, size,
                                     reason, remedy_for_being_alone(name, size)));
}

LauncherInfo read(const Launcher& launcher) {
  LauncherInfo info{launcher.kind, number_in(launcher.rank, -1), number_in(launcher.size, 1)};
  // PMIx need not announce the size.
  if (info.size <= 1 && info.kind != Kind::mpi) return {};
  process_rank = std::max(info.rank, 0);
  if (info.kind == Kind::none) refuse(launcher.size, "Open MPI did not start this process");
  if (info.kind == Kind::mpi) return info;
  if (info.rank < 0 || info.rank >= info.size)
    refuse(launcher.size,
           fmt::format("{} is '{}', and not one of them", launcher.rank, variable(launcher.rank)));
  if (info.kind == Kind::by_hand || info.kind == Kind::torchrun) {
    const int port = number_in("MASTER_PORT", 0);
    if (variable("MASTER_ADDR").empty() || port < 1 || port > 65535)
      refuse(launcher.size, "MASTER_ADDR and MASTER_PORT do not say where they meet");
  }
  return info;
}

}  // namespace

std::string remedy_for_being_alone(std::string_view name, int size) {
  return fmt::format(
      "Start it with `lockstep run -n {} PROGRAM`, torchrun, Open MPI's `mpirun` or `srun`, or "
      "unset {} to run one rank.",
      size, name);
}

bool LauncherInfo::was_started_by_launcher(int size) {
  return std::ranges::any_of(kLaunchers, [size](const Launcher& launcher) {
    return launcher.kind != Kind::by_hand && !variable(launcher.variables.front()).empty() &&
           number_in(launcher.size, 1) >= size;
  });
}

bool LauncherInfo::announces_others() {
  return std::ranges::any_of(
      kLaunchers, [](const Launcher& launcher) { return number_in(launcher.size, 1) > 1; });
}

LauncherInfo LauncherInfo::claim() {
  const std::string earlier = variable(kClaimVariable);
  const bool is_inherited = !earlier.empty() && number_in(kClaimVariable, 0) != getpid();
  const auto is_claimed = [&](const Launcher& launcher) {
    return is_inherited && earlier.find(launcher.identity()) != std::string::npos;
  };
  const auto* const found = std::ranges::find_if(kLaunchers, [&](const Launcher& launcher) {
    // A stray RANK, or a step of one task, says nothing of the launchers around or within it.
    const bool is_weak = launcher.kind == Kind::by_hand || launcher.kind == Kind::slurm;
    return !variable(launcher.variables.front()).empty() && !is_claimed(launcher) &&
           !(is_weak && number_in(launcher.size, 1) <= 1);
  });
  if (found == kLaunchers.end() && is_inherited) return {.is_child_of_rank = true};
  const LauncherInfo info = found != kLaunchers.end() ? read(*found) : LauncherInfo{};
  // Copies that each became a world of one would train apart.
  const bool is_alone = info.kind == Kind::none || number_in(found->size, 0) == 1;
  if (is_alone && !is_inherited && number_in("WORLD_SIZE", 1) > 1)
    refuse("WORLD_SIZE", "this process is alone");
  std::string claim = std::to_string(getpid());
  for (const Launcher& launcher : kLaunchers) claim += launcher.identity();
  setenv(kClaimVariable, claim.c_str(), /*overwrite=*/1);
  return info;
}

}  // namespace lockstep::detail
