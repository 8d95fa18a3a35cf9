#pragma once

#include <optional>

#include <ATen/ops/arange.h>

#include "comm/src/backends/device_backend.h"

// A link that initialises may still hang or deliver zeros, so each is tested with known data.

namespace lockstep::detail {

class GroupImpl;

/// How a group's device tensors travel without the host. With neither back end, they cannot.
struct DeviceLink {
  std::shared_ptr<DeviceBackend> nccl{};
  std::shared_ptr<DeviceBackend> staging{};
  /// The size from which staging is the faster of the two.
  std::int64_t staging_from = 0;

  [[nodiscard]] bool exists() const { return nccl || staging; }
  [[nodiscard]] DeviceBackend& for_size(std::int64_t bytes) const {
    return staging && (!nccl || bytes >= staging_from) ? *staging : *nccl;
  }
};

/// What a new link is tested with. Each rank passes its number plus one. Some links deliver zeros,
/// so no value here is zero.
inline at::Tensor known_values(std::int64_t factor, std::int64_t count) {
  return at::arange(count, at::kLong).add_(count).mul_(factor);
}

inline bool is_sum_of_known_values(const at::Tensor& data, std::int64_t ranks) {
  return data.cpu().equal(known_values(ranks * (ranks + 1) / 2, data.numel()));
}

/// Collective. Opens a group's NCCL back end, and tests its collectives under a deadline.
///
/// Returns null on every rank, with a warning, if the link fails or delivers wrong data on any.
/// Throws on every rank if it hangs.
std::shared_ptr<DeviceBackend> connect_nccl(GroupImpl& group);

/// The same for staging, among ranks of one machine.
std::shared_ptr<DeviceBackend> connect_staging(GroupImpl& group);

/// Collective. Tests the sends between `root` and each rank, or without one between all pairs. NCCL
/// connects these at their first use, which can take gigabytes of each GPU, so they are not tested
/// before a call needs them. False on every rank, with a warning, if data arrives wrong.
bool sends_correctly(GroupImpl& group, DeviceBackend& nccl, std::optional<int> root);

}  // namespace lockstep::detail
