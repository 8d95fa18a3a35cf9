#pragma once

#include <memory>

#include "launch/src/run/protocol.h"

namespace lockstep::launch {

/// The processes through which a supervisor reaches the agents of a job.
class JobProcesses {
 public:
  using OnNotice = std::function<void(const Notice&)>;

  virtual ~JobProcesses() = default;

  /// What to wait on for `pump`.
  [[nodiscard]] virtual std::vector<int> readers() const = 0;
  /// Handles some of what has come. Returns false if nothing had.
  virtual bool pump(const OnNotice& on_notice) = 0;
  /// Takes the end of any child of the supervisor's.
  virtual void on_end(pid_t child, int wait_status, const OnNotice& on_notice) = 0;
  /// False once the processes that it started have ended.
  [[nodiscard]] virtual bool is_running() const = 0;

  /// Sends a signal to every agent.
  virtual void send(int signal) const = 0;
  /// Has the agents stop their programs, by `kStopSignal`, `kInterruptSignal` or `kAbortSignal`.
  /// Returns when to `abort`, if they have not all ended.
  virtual Clock::time_point stop(int request) = 0;
  virtual void abort() = 0;

  /// Whether what is on standard error may end in the middle of a line. It then no longer does.
  virtual bool take_open_line() = 0;
};

/// Starts an agent for each rank, on this machine.
std::unique_ptr<JobProcesses> start_directly(LaunchSpec spec);

}  // namespace lockstep::launch
