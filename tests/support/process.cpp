#include "tests/support/process.h"

#include <sys/wait.h>

#include <cstdlib>
#include <fstream>
#include <regex>
#include <sstream>

#include <fmt/format.h>
#include <gtest/gtest.h>

namespace lockstep::testing {
namespace {

std::string read(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

}  // namespace

nlohmann::json Outcome::json() const {
  const std::string_view lines = std::string_view(out).substr(0, out.find_last_not_of('\n') + 1);
  return nlohmann::json::parse(lines.substr(lines.rfind('\n') + 1));
}

Outcome run(const std::string& command, int deadline_seconds) {
  const ScratchFolder folder;
  const char* flag = std::getenv("LOCKSTEP_TEST_START");
  const char* other_build = std::getenv("LOCKSTEP_TEST_FIRST_PATH");
  const std::string programs =
      (other_build != nullptr ? other_build + std::string(":") : "") + LOCKSTEP_TEST_PROGRAMS;
  const std::string script = folder.write(
      "command", flag != nullptr ? std::regex_replace(command, std::regex("lockstep run"),
                                                      fmt::format("$& {}", flag))
                                 : command);
  // NOLINTNEXTLINE(bugprone-command-processor): the tests are about what a user types in a shell.
  const int status = std::system(
      fmt::format("PATH='{0}':$PATH MOCK_CUDA_LOG='{2}.mock' timeout --kill-after=10 {1} bash "
                  "'{2}' </dev/null >'{2}.out' 2>'{2}.err'",
                  programs, deadline_seconds, script)
          .c_str());
  Outcome outcome{WEXITSTATUS(status), read(script + ".out"), read(script + ".err"),
                  read(script + ".mock")};
  EXPECT_EQ(occurrences(outcome.mock, "COMPLAINT"), 0) << command << '\n' << outcome.mock;
  return outcome;
}

Outcome run_leaving_nothing(const std::string& command, int deadline_seconds) {
  // The folder's name also marks the processes, which inherit it.
  const ScratchFolder shared;
  Outcome outcome = run(
      fmt::format("export OMPI_MCA_btl_vader_backing_directory='{}'\n{}", shared.path(), command),
      deadline_seconds);
  const Outcome left =
      run(fmt::format("for try in $(seq 150); do left=$(grep -lsF '{0}' /proc/[0-9]*/environ); [ "
                      "-z \"$left\" ] && break; sleep 0.1; done\n"
                      "for file in $left; do cat ${{file%environ}}comm; done; ls '{0}'",
                      shared.path()));
  EXPECT_EQ(left.out, "") << "this was left behind by: " << command;
  return outcome;
}

std::string host_name() {
  const std::string line = read("/proc/sys/kernel/hostname");
  return line.substr(0, line.find('\n'));
}

std::string with_mock_gpus(std::string_view gpus, const std::string& home) {
  return fmt::format(
      "unset CUDA_VISIBLE_DEVICES XDG_CACHE_HOME LOCKSTEP_LINK \"${{!NCCL_@}}\"; export "
      "MOCK_CUDA_GPUS='{}' HOME='{}' LD_LIBRARY_PATH='{}'; ",
      gpus, home, LOCKSTEP_TEST_DRIVER);
}

std::string with_small_shm() {
  return R"(unshare --map-root-user --mount sh -c 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"' - )";
}

int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1))
    ++count;
  return count;
}

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "lockstep-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string ScratchFolder::write(const std::string& name, std::string_view content) const {
  const std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

}  // namespace lockstep::testing
