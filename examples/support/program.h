#pragma once

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <lockstep/group.h>

// What the example programs have in common: a command line, and a report at the end.

namespace examples {

class Program : public CLI::App {
 public:
  explicit Program(const std::string& description);

  /// For `--help` or a mistake, only the first rank prints, and all exit.
  void parse_or_exit(int argc, char** argv);

  /// Collective. Adds `peak_rss_mb`, the largest over ranks, and prints `results` once: as one line
  /// of JSON with `--json`, and else one key a line.
  void report(const lockstep::Group& group, nlohmann::ordered_json results) const;

 private:
  bool json_ = false;
};

}  // namespace examples
