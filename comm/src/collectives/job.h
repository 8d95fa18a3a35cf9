#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <c10/core/Device.h>

#include "comm/src/backends/platform.h"
#include "comm/src/diagnostics/waiter.h"
#include "comm/src/ordering/backward_order.h"
#include "comm/src/ordering/link_set.h"

namespace lockstep::detail {

class GroupImpl;

/// What all the groups of one `World` share.
struct Job {
  std::shared_ptr<Platform> platform;
  /// The node index of each world rank.
  std::vector<int> node_of;
  TimeoutPolicy timeouts;
  std::optional<HangDetector> hang_detector;

  c10::Device device = c10::kCPU;
  /// False where device tensors are staged through the host.
  bool wants_device_link = false;
  DeviceFailure device_failure;
  LinkSet links{*this};
  BackwardOrder backward_order;
  bool has_warned_of_gathered_graph = false;
  /// Has `exit` end the job before it destroys the static objects made so far. A back end makes
  /// some when it connects, and needs them to close.
  std::function<void()> register_exit_hook;

  /// Every group, so that the end of the world can close them.
  std::vector<std::weak_ptr<GroupImpl>> groups;
  /// The groups that have ever had a follower's handler. They stay to the end, since ranks have to
  /// agree on this list, and models need not die at the same moment on all of them.
  std::vector<std::shared_ptr<GroupImpl>> joinable;
};

}  // namespace lockstep::detail
