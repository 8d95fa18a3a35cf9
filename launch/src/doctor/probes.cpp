#include "launch/src/doctor/probes.h"

#include <ranges>
#include <sstream>

#include <fmt/format.h>

#include "launch/src/run/environment.h"
#include "launch/src/run/supervisor.h"

namespace lockstep::launch {

std::string ProbeResult::failure() const {
  const std::string stage = facts.value("stage", "starting");
  if (child.timed_out) return fmt::format("{}: hung, and was ended", stage);
  // Without an error of the probe's, the first line that is more than a rule.
  const std::string text = facts.value("error", child.err);
  const std::size_t start = text.find_first_not_of("-\n ");
  if (start == std::string::npos) return fmt::format("{}: it ended without a word", stage);
  return fmt::format("{}: {}", stage, text.substr(start, text.find('\n', start) - start));
}

ProbeResult Probes::run(const std::string& task, const Placement& ranks,
                        const detail::Settings& environment) const {
  const auto start = [&] {
    detail::export_settings(environment, /*overwrite=*/true);
    const auto keys = std::views::keys(environment);
    const Arguments names(keys.begin(), keys.end());
    // The deadline out here is the one that decides.
    setenv("LOCKSTEP_TIMEOUT", std::to_string(4 * deadline.count()).c_str(), /*overwrite=*/1);
    setenv("LOCKSTEP_PLAN_EXPLAINED", "1", /*overwrite=*/1);
    Arguments command = program;
    command.push_back(task);
    forget_outer_launcher();
    if (ranks.empty() || !is_local(ranks))
      replace_process(ranks.empty() ? command : mpirun_command(ranks, command, names));
    const LaunchSpec spec{.placement = ranks,
                          .master_address = "127.0.0.1",
                          .grace_seconds = 0.5,
                          .program = command};
    return supervise(spec, [&] { return start_directly(spec); }).status;
  };
  ProbeResult result{.child = run_child(start, deadline)};
  std::istringstream lines(result.child.out);
  for (std::string line; std::getline(lines, line);) {
    // NCCL's own log may be among the lines.
    const auto parsed = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    // The first error is the cause of the others.
    if (parsed.is_object() && !(parsed.contains("error") && result.facts.contains("error")))
      result.facts.update(parsed);
  }
  return result;
}

}  // namespace lockstep::launch
