#pragma once

namespace lockstep::detail {

class Communicator;
class DeviceLink;

/// Collective. Opens a group's device link, and proves it with an exchange of known data under a
/// deadline, since a link that initialises may still hang or deliver zeros.
///
/// Returns null on every rank, with a warning, if the link fails or delivers wrong data; the group
/// then stages through the host. Throws on every rank if it hangs.
DeviceLink* connect_devices(Communicator& group);

}  // namespace lockstep::detail
