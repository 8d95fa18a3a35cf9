#pragma once

#include <memory>
#include <optional>

// A link that initialises may still hang or deliver zeros, so each is tested with known data.

namespace lockstep::detail {

class GroupImpl;
class DeviceBackend;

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
