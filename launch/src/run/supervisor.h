#pragma once

#include "launch/src/run/job_processes.h"

namespace lockstep::launch {

struct Ending {
  /// That of the first rank to fail, or 128 plus the signal that stopped the job.
  int status = 0;
  bool was_stopped = false;
  /// The rank has said why itself.
  bool is_explained = false;
};

/// Calls `start`, and waits until the job is over and none of its processes on this machine is
/// left. Says which rank failed first, and stops the others. SIGINT and SIGTERM stop the job, and
/// so does SIGHUP, except under nohup.
Ending supervise(const LaunchSpec& spec,
                 const std::function<std::unique_ptr<JobProcesses>()>& start);

}  // namespace lockstep::launch
