#include "launch/src/doctor/probes.h"

#include <cstdlib>
#include <sstream>

#include <fmt/format.h>

namespace lockstep::launch {
namespace {

/// Our own first message, or else the first line that is more than a rule.
std::string first_complaint(const std::string& text) {
  constexpr std::string_view kOurs = "lockstep: ";
  const std::size_t ours = text.find(kOurs);
  const std::size_t start =
      ours != std::string::npos ? ours + kOurs.size() : text.find_first_not_of("-\n ");
  if (start == std::string::npos) return "it ended without a word";
  return text.substr(start, text.find('\n', start) - start);
}

}  // namespace

std::string ProbeResult::failure() const {
  const std::string stage = facts.value("stage", "starting");
  if (child.timed_out) return fmt::format("{}: hung, and was ended", stage);
  return fmt::format("{}: {}", stage, first_complaint(child.err));
}

ProbeResult Probes::run(const std::string& task, const Placement& ranks,
                        const detail::Settings& environment) const {
  const auto start = [&] {
    Arguments names;
    for (const auto& [name, value] : environment) {
      setenv(names.emplace_back(name).c_str(), value.c_str(), /*overwrite=*/1);
    }
    // The deadline out here is the one that decides.
    setenv("LOCKSTEP_TIMEOUT", std::to_string(4 * deadline_.count()).c_str(), /*overwrite=*/1);
    setenv("LOCKSTEP_PLAN_EXPLAINED", "1", /*overwrite=*/1);
    Arguments command = program_;
    command.push_back(task);
    replace_process(ranks.empty() ? command : mpirun_command(ranks, command, names));
  };
  ProbeResult result{.child = run_child(start, deadline_)};
  std::istringstream lines(result.child.out);
  for (std::string line; std::getline(lines, line);) {
    // NCCL's own log may be among the lines.
    const auto parsed = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (parsed.is_object()) result.facts.update(parsed);
  }
  return result;
}

}  // namespace lockstep::launch
