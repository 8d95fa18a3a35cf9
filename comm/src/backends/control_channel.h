#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "comm/internal/check_header.h"

namespace lockstep::detail {

/// Merges one check header from each rank of a group, round after round. Posting and polling are
/// apart, so that a rank can wait on several groups at once.
class ControlChannel {
 public:
  virtual ~ControlChannel() = default;

  /// Enters the next round. `payload` is at most `payload_capacity()` bytes.
  virtual void post(const CheckHeader& header, std::span<const std::byte> payload) = 0;

  /// The merged header, once every rank has posted.
  virtual std::optional<CheckHeader> poll() = 0;

  /// How much data can travel with a header.
  [[nodiscard]] virtual std::size_t payload_capacity() const { return 0; }

  /// What a rank posted in the round that just ended.
  [[nodiscard]] virtual const std::byte* payload(int /*rank*/) const { return nullptr; }

  /// The ranks that are known not to have posted.
  [[nodiscard]] virtual std::vector<int> absent() const { return {}; }
};

}  // namespace lockstep::detail
