#pragma once

#include <functional>
#include <optional>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <lockstep/group.h>

// `lockstep score coco` and `lockstep score conll`.

namespace lockstep::score {

struct Scores {
  std::string table;
  nlohmann::ordered_json json;
};

/// Collective. Reads the files and scores them. If any rank finds a fault in a file, the first is
/// printed once, and there are no scores.
using Command = std::function<std::optional<Scores>(const Group&)>;

/// Each describes its command to `app`, and returns it, to be run once that has parsed.
Command add_coco(CLI::App& app);
Command add_conll(CLI::App& app);

}  // namespace lockstep::score
