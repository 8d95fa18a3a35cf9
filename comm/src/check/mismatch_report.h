#pragma once

#include <array>
#include <span>
#include <string>

#include <lockstep/error.h>

#include "comm/internal/collective_call.h"

namespace lockstep::detail {

/// A rank's side of a check that failed. Its size is fixed, so one exchange gathers them all.
struct RankDiagnostic {
  RankDiagnostic() = default;
  explicit RankDiagnostic(const CollectiveCall& own);

  std::array<char, 511> call{};
  std::array<char, 1536> error{};
  /// Of the exception that `error` describes.
  std::array<char, 128> type{};
  bool finished = false;
};

/// For ranks that made different calls. `members` are their world ranks.
Error::Details explain_mismatch(std::span<const RankDiagnostic> all, std::span<const int> members);

/// The message for a call that failed on some ranks, and its parts.
std::pair<std::string, Error::Details> explain_errors(std::span<const RankDiagnostic> all,
                                                      std::span<const int> members);

}  // namespace lockstep::detail
