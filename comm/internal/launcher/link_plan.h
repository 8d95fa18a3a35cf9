#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/internal/launcher/inventory.h"
#include "comm/internal/launcher/link_mode.h"

namespace lockstep::detail {

struct LinkPlan {
  LinkMode mode;
  /// Why no faster mode, in plain words.
  std::string reason;
  /// What the user should hear, such as that a verdict is stale; usually empty.
  std::string note{};
  /// The size from which staging is used in place of the mode, if there is one.
  std::optional<std::int64_t> staging_from{};
};

/// The kinds of path that the driver claims between any two of these GPUs.
std::set<PeerPath> paths_among(const Inventory& inventory, const std::vector<std::string>& uuids);

/// The fastest mode that is safe to try on these GPUs with nothing proved. A peer-to-peer hang can
/// wedge a card until it is reset, so only links with a good record are trusted.
LinkPlan cautious_plan(const Inventory& inventory, const std::vector<std::string>& uuids);

/// Whether NCCL would need more of /dev/shm on this mode than is free.
bool lacks_shared_memory(const Inventory& inventory, LinkMode mode,
                         const std::vector<std::string>& uuids);
std::string shared_memory_remedy(std::size_t ranks);

/// The plan for a job on these GPUs of one machine: the mode that `LOCKSTEP_LINK` names, or else
/// the doctor's verdict, or else the cautious one. Throws if `LOCKSTEP_LINK` names none.
LinkPlan plan_links(const Inventory& inventory, const std::vector<std::string>& uuids);

}  // namespace lockstep::detail
