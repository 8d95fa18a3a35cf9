#include "comm/internal/launcher/link_mode.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <ranges>
#include <stdexcept>

#include <fmt/ranges.h>

namespace lockstep::detail {
namespace {

struct LinkModeText {
  std::string_view name;
  std::string_view meaning;
};

constexpr std::array<LinkModeText, 7> kLinkModes{{
    {"direct", "NCCL with its defaults, peer-to-peer included"},
    {"nvlink", "NCCL, with peer-to-peer over NVLink only, and no sums in its switches"},
    {"no-p2p", "NCCL through shared host memory, with peer-to-peer off"},
    {"no-cumem-host", "NCCL through /dev/shm, with peer-to-peer and cuMem host memory off"},
    {"no-cumem", "NCCL through /dev/shm, with peer-to-peer and all cuMem memory off"},
    {"sockets", "NCCL through sockets, with peer-to-peer, shared memory and InfiniBand off"},
    {"staging", "the GPUs' copy engines, through pinned host memory, with NCCL off"},
}};

/// The first value of a name wins, as it does in NCCL.
void add_assignment(Settings& settings, std::string_view line) {
  const std::size_t equals = line.find('=');
  if (!line.starts_with("NCCL_") || equals == std::string_view::npos) return;
  settings.emplace(line.substr(0, equals), line.substr(equals + 1));
}

void add_file(Settings& settings, const std::string& path) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) add_assignment(settings, line);
}

Settings user_settings() {
  Settings settings;
  for (char** entry = environ; *entry != nullptr; ++entry) add_assignment(settings, *entry);
  if (const char* file = std::getenv("NCCL_CONF_FILE")) {
    add_file(settings, file);
  } else if (const char* home = std::getenv("HOME")) {
    add_file(settings, std::string(home) + "/.nccl.conf");
  }
  add_file(settings, "/etc/nccl.conf");
  // NCCL takes its default for an empty value, such as a script leaves that passes on an unset one.
  std::erase_if(settings, [](const auto& setting) { return setting.second.empty(); });
  return settings;
}

}  // namespace

std::string_view name_of(LinkMode mode) {
  return kLinkModes[static_cast<std::size_t>(mode)].name;
}

std::string_view meaning_of(LinkMode mode) {
  return kLinkModes[static_cast<std::size_t>(mode)].meaning;
}

std::optional<LinkMode> link_mode_named(std::string_view name) {
  const auto* const found = std::ranges::find(kLinkModes, name, &LinkModeText::name);
  if (found == kLinkModes.end()) return std::nullopt;
  return static_cast<LinkMode>(found - kLinkModes.begin());
}

std::optional<LinkMode> forced_link_mode() {
  const std::string name = variable("LOCKSTEP_LINK");
  const std::optional<LinkMode> mode = link_mode_named(name);
  if (mode || name.empty()) return mode;
  throw std::invalid_argument(
      fmt::format("expected LOCKSTEP_LINK to be one of {}; got '{}'. Correct or unset it.",
                  fmt::join(std::views::transform(kLinkModes, &LinkModeText::name), ", "), name));
}

Settings settings_for(LinkMode mode, bool has_infiniband) {
  Settings settings;
  if (!has_infiniband || mode >= LinkMode::sockets) settings["NCCL_IB_DISABLE"] = "1";
  if (mode >= LinkMode::nvlink) settings["NCCL_NVLS_ENABLE"] = "0";
  if (mode == LinkMode::nvlink) settings["NCCL_P2P_LEVEL"] = "NVL";
  if (mode >= LinkMode::no_p2p) settings["NCCL_P2P_DISABLE"] = "1";
  if (mode >= LinkMode::no_cumem_host) settings["NCCL_CUMEM_HOST_ENABLE"] = "0";
  if (mode >= LinkMode::no_cumem) settings["NCCL_CUMEM_ENABLE"] = "0";
  if (mode >= LinkMode::sockets) settings["NCCL_SHM_DISABLE"] = "1";
  return settings;
}

Settings without_users(Settings wanted) {
  const Settings users = user_settings();
  // The two decide one thing, and ours for the one would overrule the user's for the other.
  const bool decided_p2p = users.contains("NCCL_P2P_DISABLE") || users.contains("NCCL_P2P_LEVEL");
  std::erase_if(wanted, [&](const auto& setting) {
    return users.contains(setting.first) || (decided_p2p && setting.first.starts_with("NCCL_P2P_"));
  });
  return wanted;
}

bool user_overrides_link_mode() {
  Settings lowest = settings_for(LinkMode::sockets, /*has_infiniband=*/true);
  // A verdict is about one machine, where only the lowest mode could use InfiniBand.
  lowest.erase("NCCL_IB_DISABLE");
  return without_users(lowest) != lowest;
}

}  // namespace lockstep::detail
