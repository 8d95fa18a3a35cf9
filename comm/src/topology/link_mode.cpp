#include "comm/internal/launcher/link_mode.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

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

std::string link_mode_names() {
  std::string names;
  for (const LinkModeText& mode : kLinkModes)
    names.append(names.empty() ? "" : ", ").append(mode.name);
  return names;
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

Settings user_settings() {
  Settings settings;
  for (char** entry = environ; *entry != nullptr; ++entry) add_assignment(settings, *entry);
  if (const char* file = std::getenv("NCCL_CONF_FILE")) {
    add_file(settings, file);
  } else if (const char* home = std::getenv("HOME")) {
    add_file(settings, std::string(home) + "/.nccl.conf");
  }
  add_file(settings, "/etc/nccl.conf");
  return settings;
}

Settings without(Settings wanted, const Settings& users) {
  // The two decide one thing, and ours for the one would overrule the user's for the other.
  const bool decided_p2p = users.contains("NCCL_P2P_DISABLE") || users.contains("NCCL_P2P_LEVEL");
  std::erase_if(wanted, [&](const auto& setting) {
    return users.contains(setting.first) || (decided_p2p && setting.first.starts_with("NCCL_P2P_"));
  });
  return wanted;
}

bool overrides_link_mode(const Settings& users) {
  Settings lowest = settings_for(LinkMode::sockets, /*has_infiniband=*/true);
  // A verdict is about one machine, where only the lowest mode could use InfiniBand.
  lowest.erase("NCCL_IB_DISABLE");
  return without(lowest, users) != lowest;
}

void export_settings(const Settings& settings) {
  for (const auto& [name, value] : settings) setenv(name.c_str(), value.c_str(), /*overwrite=*/0);
}

TemporarySettings::TemporarySettings(const Settings& settings) {
  for (const auto& [name, value] : settings) {
    std::optional<std::string>& before = displaced_[name];
    if (const char* text = std::getenv(name.c_str())) before = text;
    setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  }
}

TemporarySettings::~TemporarySettings() {
  for (const auto& [name, value] : displaced_)
    value ? setenv(name.c_str(), value->c_str(), /*overwrite=*/1) : unsetenv(name.c_str());
}

}  // namespace lockstep::detail
