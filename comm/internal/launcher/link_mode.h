#pragma once

#include <optional>
#include <string_view>

#include "comm/internal/launcher/variables.h"

namespace lockstep::detail {

/// The ways that GPU tensors can travel, fastest first. This is also the fallback order.
enum class LinkMode { direct, nvlink, no_p2p, no_cumem_host, no_cumem, sockets, staging };

/// The name that `LOCKSTEP_LINK` and the doctor's verdict use.
std::string_view name_of(LinkMode mode);
std::optional<LinkMode> link_mode_named(std::string_view name);
/// The mode that `LOCKSTEP_LINK` names, if it is set. Throws if it names none.
std::optional<LinkMode> forced_link_mode();

/// What the mode means, in plain words.
std::string_view meaning_of(LinkMode mode);

/// NCCL's variables for a mode. Staging needs none, and has those of the mode above for the sake
/// of programs that use NCCL directly.
Settings settings_for(LinkMode mode, bool has_infiniband);

/// `wanted`, less whatever the user has decided, in the environment or in nccl.conf.
Settings without_users(Settings wanted);

/// Whether the user's settings decide something that modes differ in.
bool user_overrides_link_mode();

}  // namespace lockstep::detail
