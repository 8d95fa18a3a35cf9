#pragma once

#include "comm/internal/launcher/variables.h"
#include "comm/src/backends/platform.h"
#include "comm/src/ordering/join.h"
#include "comm/src/ordering/work_queue.h"

namespace lockstep::detail {

class GroupImpl;

/// What all the groups of one `World` share.
struct Job {
  /// Collective. `machine` is this machine's part of `ranks`.
  Job(const Bootstrap& ranks, const Bootstrap& machine) : diagnostics(ranks, machine) {}

  /// Before the back end's first launch.
  void add_backend(std::shared_ptr<DeviceBackend> backend) {
    if (register_exit_hook) register_exit_hook();
    queue.add(std::move(backend), device);
  }

  Diagnostics diagnostics;
  HostNetwork network;
  WorkQueue queue{diagnostics};
  JoinRegistry joins;
  ExpectedCalls expected_calls;

  c10::Device device = c10::kCPU;
  bool uses_nccl = false;
  /// NCCL's variables that hold only while one of this job's communicators starts.
  Settings nccl_start;
  /// The size from which the doctor has found staging to be faster than NCCL on this machine.
  std::optional<std::int64_t> staging_from;
  bool uses_mpi = false;
  std::atomic<bool> has_warned_of_gathered_graph = false;

  /// Has `exit` end the job before it destroys the static objects made so far. A back end makes
  /// some when it connects, and needs them to close.
  std::function<void()> register_exit_hook;
  /// Every group, so that the end of the world can close them.
  std::vector<std::weak_ptr<GroupImpl>> groups;
  std::mutex groups_mutex;
};

}  // namespace lockstep::detail
