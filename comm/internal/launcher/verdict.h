#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "comm/internal/launcher/inventory.h"
#include "comm/internal/launcher/link_mode.h"

// The mode that `lockstep doctor` has proved, kept for later jobs. See docs/reference/formats.md.

namespace lockstep::detail {

struct StoredVerdict {
  std::optional<LinkMode> mode{};
  /// Why a file that exists was ignored.
  std::string note{};
  /// The size from which staging was faster than the mode, if it was.
  std::optional<std::int64_t> staging_from{};
};

/// Named after the machine's GPUs, since machines may share a home folder.
std::filesystem::path verdict_path(const Inventory& inventory);

/// The mode that was proved for these GPUs, with this driver and this NCCL. Never throws.
StoredVerdict load_verdict(const Inventory& inventory, const std::vector<std::string>& uuids);

/// Replaces the file in one step. Throws if it cannot be written.
void store_verdict(const Inventory& inventory, const std::vector<std::string>& uuids, LinkMode mode,
                   std::optional<std::int64_t> staging_from = {});

}  // namespace lockstep::detail
