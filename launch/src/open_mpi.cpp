#include "launch/src/open_mpi.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include <fmt/format.h>

namespace lockstep::launch {
namespace {

namespace fs = std::filesystem;

bool is_executable(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

/// Finds a program as a shell would.
std::optional<std::string> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    return is_executable(name) ? std::optional(name) : std::nullopt;
  }
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path candidate = fs::path(folder.empty() ? "." : folder) / name;
    if (is_executable(candidate)) return candidate;
  }
  return std::nullopt;
}

/// The one that belongs to the MPI of this build comes first: another's ranks would not meet.
std::string find_mpirun() {
  for (const char* candidate : {LOCKSTEP_MPIRUN, "mpirun"}) {
    if (const auto found = find_program(candidate)) return *found;
  }
  throw std::runtime_error(
      "cannot find mpirun. Install Open MPI, or put its bin folder on the PATH.");
}

}  // namespace

Arguments mpirun_command(int ranks, Arguments program) {
  const auto found = find_program(program.front());
  if (!found) {
    throw std::runtime_error(fmt::format(
        "cannot run '{0}': it is not an executable file{1}.", program.front(),
        is_executable(program.front()) ? " on the PATH. Write ./" + program.front() : ""));
  }
  program.front() = *found;

  // By default mpirun pins each of two ranks to one core, and refuses more ranks than cores.
  Arguments command{find_mpirun(), "-n",   std::to_string(ranks),
                    "--bind-to",   "none", "--oversubscribe"};
  if (geteuid() == 0) command.emplace_back("--allow-run-as-root");
  command.insert(command.end(), program.begin(), program.end());
  return command;
}

std::string helper_path(const std::string& name) {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "libexec/lockstep" / name;
}

void replace_process(const Arguments& command) {
  std::vector<char*> words;
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execv(words.front(), words.data());
  throw std::system_error(errno, std::generic_category(), "cannot run " + command.front());
}

}  // namespace lockstep::launch
