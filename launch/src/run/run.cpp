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

#include "launch/src/mpi/mpirun.h"
#include "launch/src/run/environment.h"
#include "launch/src/run/supervisor.h"

namespace lockstep::launch {
namespace {

using namespace detail;

Arguments with_full_path(Arguments program) {
  const std::string name = program.front();
  const auto found = find_program(name);
  if (!found) {
    throw std::runtime_error(
        fmt::format("cannot run '{}': it is not an executable file{}.", name,
                    find_program("./" + name) ? " on the PATH. Write ./" + name : ""));
  }
  program.front() = std::filesystem::absolute(*found);
  return program;
}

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
  // On other hosts, each rank's keeper looks at the GPUs that are there.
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
  const char* chosen = std::getenv("MASTER_PORT");
  if (const long port = chosen != nullptr ? std::strtol(chosen, nullptr, 10) : 0; port > 0) {
    return static_cast<int>(port);
  }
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

Arguments command_for(const LaunchSpec& spec, const Arguments& variables) {
  Arguments stand_in = encode(spec);
  stand_in.insert(stand_in.begin(), {own_path(), std::string(kRankCommand)});
  return mpirun_command(spec.placement, stand_in, variables);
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

void print_plan(const LaunchSpec& spec, const Inventory& inventory, Settings settings,
                const Arguments& command) {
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
  std::string line;
  for (const std::string& word : command) line += (line.empty() ? "" : " ") + quoted(word);
  fmt::print("{}\n", line);
}

}  // namespace

int run(const RunOptions& options) {
  const Arguments variables = export_variables(options.variables);
  const Inventory inventory = inventory_for_job(options.timeout_seconds);
  const int gpus = static_cast<int>(visible_gpus(inventory).size());
  const Placement placement = place_ranks(options.placement, std::max(gpus, 1));
  LaunchSpec spec{.placement = placement,
                  .master_address = master_address(placement),
                  .master_port = master_port(),
                  .grace_seconds = options.grace_seconds,
                  .tag_output = options.tag_output,
                  .log_dir = options.dry_run ? options.log_dir : make_log_dir(options.log_dir),
                  .program = with_full_path(options.program)};
  const Settings settings = job_variables(options, placement, inventory);
  for (const auto& [name, value] : settings) setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  if (options.dry_run) {
    print_plan(spec, inventory, settings, command_for(spec, variables));
    return 0;
  }

  while (true) {
    const Ending ending = supervise(command_for(spec, variables), spec);
    if (ending.status == 0 || ending.was_stopped || spec.restarts == options.max_restarts) {
      return ending.status;
    }
    fmt::print(stderr, "lockstep: starting the job again ({} of {}).\n", ++spec.restarts,
               options.max_restarts);
    spec.master_port = master_port();
  }
}

}  // namespace lockstep::launch
