#include "examples/support/program.h"

#include <sys/resource.h>

#include <cstdlib>
#include <iostream>

#include <fmt/format.h>

namespace examples {

Program::Program(const std::string& description) : CLI::App(description) {
  option_defaults()->always_capture_default();
  add_flag("--json", json_, "End the output with one line of JSON");
}

void Program::parse_or_exit(int argc, char** argv) {
  try {
    parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    // The first rank's status is the job's. Another that failed first would cut its message short.
    const char* rank = std::getenv("RANK");
    if (rank == nullptr) rank = std::getenv("OMPI_COMM_WORLD_RANK");
    std::exit(rank == nullptr || std::string_view(rank) == "0" ? App::exit(error) : 0);
  }
}

void Program::report(const lockstep::Group& group, nlohmann::ordered_json results) const {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  results["peak_rss_mb"] = group.all_reduce(usage.ru_maxrss / 1024, lockstep::Reduce::max);
  if (group.rank() != 0) return;
  if (json_) {
    std::cout << results.dump() << '\n';
    return;
  }
  for (const auto& item : results.items()) {
    std::cout << fmt::format("{:<18} {}\n", item.key(), item.value().dump());
  }
}

}  // namespace examples
