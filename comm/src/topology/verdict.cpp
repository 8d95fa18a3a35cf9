#include "comm/internal/launcher/verdict.h"

#include <algorithm>
#include <fstream>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "comm/internal/files.h"
#include "comm/internal/hash.h"

namespace lockstep::detail {
namespace {

constexpr int kFormat = 1;
constexpr const char* kStagingFrom = "staging_from_bytes";

fs::path cache_folder() {
  const fs::path cache = variable("XDG_CACHE_HOME");
  return (cache.empty() ? fs::path(variable("HOME")) / ".cache" : cache) / "lockstep";
}

/// Why the verdict does not apply; empty if it does. Throws if it is damaged.
std::string why_not_valid(const nlohmann::json& verdict, const Inventory& inventory,
                          const std::vector<std::string>& uuids) {
  if (const int format = verdict.at("format"); format != kFormat) {
    return fmt::format("has format {}, which this release does not know", format);
  }
  if (const std::string driver = verdict.at("driver"); driver != inventory.driver) {
    return fmt::format("is for driver {}, not {}", driver, inventory.driver);
  }
  if (const int nccl = verdict.at("nccl"); nccl != inventory.nccl) {
    return fmt::format("is for NCCL {}, not {}", describe_nccl(nccl),
                       describe_nccl(inventory.nccl));
  }
  const std::vector<std::string> proved = verdict.at("gpus");
  for (const std::string& uuid : uuids) {
    if (std::ranges::count(proved, uuid) == 0) return fmt::format("does not cover {}", uuid);
  }
  return link_mode_named(verdict.at("rung").get<std::string>()) ? "" : "is damaged";
}

}  // namespace

fs::path verdict_path(const Inventory& inventory) {
  std::uint64_t machine = 0;
  for (const Gpu& gpu : inventory.gpus) {
    std::uint64_t hash = 0;
    for (const unsigned char character : gpu.uuid) hash = hash_combine(hash, character);
    machine += hash;  // A sum, since the cards' order does not matter.
  }
  return cache_folder() / fmt::format("verdict-{:016x}.json", machine);
}

StoredVerdict load_verdict(const Inventory& inventory, const std::vector<std::string>& uuids) {
  const fs::path path = verdict_path(inventory);
  std::ifstream file(path);
  if (!file) return {};
  std::string objection;
  try {
    const auto verdict = nlohmann::json::parse(file);
    objection = why_not_valid(verdict, inventory, uuids);
    if (objection.empty()) {
      StoredVerdict stored{.mode = link_mode_named(verdict.at("rung").get<std::string>())};
      if (verdict.contains(kStagingFrom))
        stored.staging_from = verdict.at(kStagingFrom).get<std::int64_t>();
      return stored;
    }
  } catch (const std::exception&) {
    objection = "is damaged";
  }
  return {.note = fmt::format(
              "ignoring the verdict in {}, which {}. Run `lockstep doctor` for a new one.",
              path.string(), objection)};
}

void store_verdict(const Inventory& inventory, const std::vector<std::string>& uuids, LinkMode mode,
                   std::optional<std::int64_t> staging_from) {
  nlohmann::ordered_json verdict{{"format", kFormat},
                                 {"gpus", uuids},
                                 {"driver", inventory.driver},
                                 {"nccl", inventory.nccl},
                                 {"rung", name_of(mode)}};
  if (staging_from) verdict[kStagingFrom] = *staging_from;
  replace_file(verdict_path(inventory), verdict.dump(2) + '\n');
}

}  // namespace lockstep::detail
