#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/src/communicator.h"

namespace lockstep::detail {

/// Collective. Rank 0's `text`.
std::string broadcast_text(Communicator& group, const Signature& call, const std::string& text);

/// Collective. Throws on every rank unless all hold the same `facts`, one line each, as rank 0. The
/// message quotes the first that differs from both sides, followed by `remedy`.
void require_same(Communicator& group, Signature call, const std::vector<std::string>& facts,
                  std::string_view remedy);

}  // namespace lockstep::detail
