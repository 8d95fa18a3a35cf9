#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "comm/internal/group.h"

namespace lockstep::detail {

/// Collective among the ranks of one machine, after a checked call. Zeroed memory that all of them
/// map, and that starts on a page. Null on every rank if any rank cannot have it.
std::shared_ptr<std::byte> share_memory(CheckedGroup& machine, std::size_t bytes);

/// Lets a GPU copy from `memory` while the host goes on, for as long as the result lives. Throws if
/// the driver refuses.
std::shared_ptr<void> pin_memory(std::span<std::byte> memory);

}  // namespace lockstep::detail
