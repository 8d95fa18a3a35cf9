#pragma once

#include <array>
#include <span>
#include <string>

#include "comm/src/util/collective_call.h"

namespace lockstep::detail {

/// A rank's account of a check that failed. Its size is fixed, so one exchange gathers them all.
struct RankDiagnostic {
  RankDiagnostic() = default;
  explicit RankDiagnostic(const CollectiveCall& own);

  std::array<char, 511> call{};
  std::array<char, 1536> error{};
  bool finished = false;
};

/// The message for ranks that made different calls. `members` are their world ranks.
std::string explain_mismatch(std::span<const RankDiagnostic> all, std::span<const int> members);

/// The message for a call that some ranks had a problem with.
std::string explain_errors(std::span<const RankDiagnostic> all, std::span<const int> members);

}  // namespace lockstep::detail
