#include "launch/src/run/run.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/launcher/agent_signals.h"
#include "comm/internal/text.h"
#include "launch/src/mpi/mpirun.h"
#include "launch/src/run/environment.h"
#include "launch/src/run/profile.h"
#include "launch/src/run/program_file.h"
#include "launch/src/run/supervisor.h"

namespace lockstep::launch {
namespace {

using namespace detail;

std::string make_log_dir(const std::string& folder) {
  std::error_code error;
  if (folder.empty()) return {};
  std::filesystem::create_directories(folder, error);
  if (error) throw std::system_error(error, "cannot make the log folder " + folder);
  return std::filesystem::absolute(folder);
}

/// Puts the user's variables in this process's environment, and returns their names.
Arguments export_variables(const Arguments& variables) {
  Arguments names;
  for (const std::string& variable : variables) {
    const std::size_t equals = variable.find('=');
    const std::string& name = names.emplace_back(variable.substr(0, equals));
    if (equals != std::string::npos)
      setenv(name.c_str(), variable.c_str() + equals + 1, /*overwrite=*/1);
    if (std::getenv(name.c_str()) == nullptr) {
      throw std::runtime_error(
          fmt::format("-x {}: no such variable is set. Write NAME=VALUE.", variable));
    }
  }
  return names;
}

/// What the options and the link plan add to every rank's environment.
Settings job_variables(const RunOptions& options, const Placement& placement,
                       const Inventory& inventory) {
  // On other hosts, each rank's agent looks at the GPUs that are there.
  Settings settings = is_local(placement) ? link_variables(inventory, count_ranks(placement),
                                                           /*is_one_node=*/true, /*explains=*/true)
                                          : Settings{};
  if (options.timeout_seconds > 0)
    settings["LOCKSTEP_TIMEOUT"] = fmt::format("{}", options.timeout_seconds);
  if (options.share_gpus) settings["LOCKSTEP_SHARE_GPUS"] = "1";
  if (isatty(STDERR_FILENO) != 0 && !options.tag_output) settings["LOCKSTEP_TERMINAL"] = "1";
  return settings;
}

std::string master_address(const Placement& placement) {
  if (placement.size() == 1) return "127.0.0.1";
  const Host& first = placement.front();
  return is_local({first}) ? own_host_name() : first.name.substr(first.name.find('@') + 1);
}

/// The user's, or else one that is free on this machine.
int master_port() {
  const long port = std::strtol(variable("MASTER_PORT").c_str(), nullptr, 10);
  if (port > 0) return static_cast<int>(port);
  const Descriptor probe =
      take_descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "find a free port");
  sockaddr_in address{};
  address.sin_family = AF_INET;
  socklen_t length = sizeof(address);
  auto* const general = reinterpret_cast<sockaddr*>(&address);
  if (bind(probe.get(), general, length) != 0 || getsockname(probe.get(), general, &length) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot find a free port");
  }
  return ntohs(address.sin_port);
}

bool needs_mpirun(const RunOptions& options, const LaunchSpec& spec) {
  if (is_local(spec.placement))
    return options.by_mpirun.value_or(has_mpi() && links_mpi(spec.program.front()));
  if (options.by_mpirun == false)
    throw std::runtime_error("--no-mpirun is for this machine alone. Leave it out, or the hosts.");
  return true;
}

/// As a shell would read it back.
std::string quoted(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("-_./:,=@+").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string text = "'";
  for (const char letter : word)
    text += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return text + "'";
}

void print_plan(const LaunchSpec& spec, const Inventory& inventory, Settings settings) {
  const std::vector<int> cores = cores_in_order();
  const char* threads = std::getenv("OMP_NUM_THREADS");
  for (int rank = 0; rank < count_ranks(spec.placement); ++rank) {
    const RankInfo info = rank_info_of(rank, spec.placement);
    const Host& host = spec.placement[info.node];
    fmt::print("rank {}: on {}, local rank {}", rank, host.name, info.local_rank);
    if (is_local({host})) {
      const std::vector<int> share = cores_for(cores, info, inventory);
      fmt::print(", cores {}, OMP_NUM_THREADS={}", fmt::join(share, ","),
                 threads != nullptr ? threads : std::to_string(threads_for(cores, share, info)));
    }
    fmt::print("\n");
  }
  settings["MASTER_ADDR"] = spec.master_address;
  settings["MASTER_PORT"] = std::to_string(spec.master_port);
  for (const auto& [name, value] : settings) fmt::print("{}={}\n", name, value);
}

void print_command(std::string_view start, const Arguments& command) {
  std::string line;
  for (const std::string& word : command) line += (line.empty() ? "" : " ") + quoted(word);
  fmt::print("{}{}\n", start, line);
}

}  // namespace

int run(const RunOptions& options) {
  if (options.ends_with != 0 && !end_with(options.ends_with, SIGTERM)) return 1;
  forget_outer_launcher();
  const Arguments variables = export_variables(options.variables);
  const Inventory inventory = inventory_for_job(options.timeout_seconds);
  const Placement placement =
      place_ranks(options.placement, std::max(count_visible_gpus(inventory), 1));
  LaunchSpec spec{.placement = placement,
                  .master_address = master_address(placement),
                  .master_port = master_port(),
                  .grace_seconds = options.grace_seconds,
                  .tag_output = options.tag_output,
                  .token = unique_suffix(),
                  .log_dir = options.dry_run ? options.log_dir : make_log_dir(options.log_dir),
                  .program = options.program};
  spec.program.front() = locate_program(spec.program.front());
  bool by_mpirun = needs_mpirun(options, spec);
  const Settings settings = job_variables(options, placement, inventory);
  export_settings(settings, /*overwrite=*/true);
  if (options.dry_run) {
    print_plan(spec, inventory, settings);
    if (!by_mpirun) print_command("each rank runs: ", spec.program);
    if (by_mpirun || has_mpi())
      print_command(by_mpirun ? "" : "with --mpirun: ", mpirun_job_command(spec, variables));
    return 0;
  }

  while (true) {
    std::optional<ProfileFolder> profile;
    if (!options.profile_dir.empty()) profile.emplace(options.profile_dir);
    const bool may_fall_back = !by_mpirun && !options.by_mpirun && has_mpi();
    may_fall_back ? setenv(kFallbackVariable, "1", /*overwrite=*/1) : unsetenv(kFallbackVariable);
    const Ending ending = supervise(
        spec, [&] { return by_mpirun ? start_by_mpirun(spec, variables) : start_directly(spec); });
    if (may_fall_back && ending.status == kNeedsMpirunStatus && ending.is_explained &&
        !ending.was_stopped) {
      notify(
          "the program starts MPI itself, or its ranks cannot share memory, so it is started again "
          "by mpirun. `lockstep run --mpirun` does that at once.");
      by_mpirun = true;
      continue;
    }
    if (ending.status == 0 || ending.was_stopped || spec.restarts == options.max_restarts) {
      if (profile) profile->report(count_ranks(placement));
      return ending.status;
    }
    fmt::print(stderr, "lockstep: starting the job again ({} of {}).\n", ++spec.restarts,
               options.max_restarts);
    spec.master_port = master_port();
  }
}

}  // namespace lockstep::launch
