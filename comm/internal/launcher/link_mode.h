#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// The ways that GPU tensors can travel, fastest first. This is also the fallback order.
enum class LinkMode { direct, nvlink, no_p2p, no_cumem_host, no_cumem, sockets, staging };

/// Environment variables, by name.
using Settings = std::map<std::string, std::string>;

/// The name that `LOCKSTEP_LINK` and the doctor's verdict use.
std::string_view name_of(LinkMode mode);
std::optional<LinkMode> link_mode_named(std::string_view name);
/// All the names, for a message.
std::string link_mode_names();

/// What the mode means, in plain words.
std::string_view meaning_of(LinkMode mode);

/// NCCL's variables for a mode. Staging needs none, and has those of the mode above for the sake
/// of programs that use NCCL directly.
Settings settings_for(LinkMode mode, bool has_infiniband);

/// The NCCL variables that the user has set, in the environment or in nccl.conf.
Settings user_settings();

/// `wanted`, less whatever the user has decided.
Settings without(Settings wanted, const Settings& users);

/// Whether the user's settings decide something that modes differ in.
bool overrides_link_mode(const Settings& users);

/// Puts settings in this process's environment, where they are not already.
void export_settings(const Settings& settings);

/// Puts settings in this process's environment for as long as it lives, over any that are there.
class TemporarySettings {
 public:
  explicit TemporarySettings(const Settings& settings);
  TemporarySettings(const TemporarySettings&) = delete;
  TemporarySettings& operator=(const TemporarySettings&) = delete;
  ~TemporarySettings();

 private:
  std::map<std::string, std::optional<std::string>> displaced_;
};

}  // namespace lockstep::detail
