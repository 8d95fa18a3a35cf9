#include "launch/src/run/supervisor.h"

#include <unistd.h>

#include <cstring>
#include <set>

#include <fmt/format.h>

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;

/// How long mpirun may take to end a job, and a killed process to go.
constexpr Clock::duration kLastWait = 1s;
/// For a request to reach the agents, and their answer to come back.
constexpr Clock::duration kLatency = 200ms;

std::vector<int> supervisor_signals() {
  // A script's background job has SIGINT ignored, but whoever sends it one means it.
  std::vector<int> signals{SIGCHLD, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGPIPE, SIGTSTP, SIGCONT};
  if (!is_ignored(SIGHUP)) signals.push_back(SIGHUP);
  return signals;
}

class Supervisor {
 public:
  Supervisor(const LaunchSpec& spec, const std::function<std::unique_ptr<JobProcesses>()>& start)
      : grace_(spec.grace()) {
    adopt_orphans();
    job_ = start();
  }

  Ending run() {
    const JobProcesses::OnNotice listener = [this](const Notice& notice) { on_notice(notice); };
    while (reap_children([&](pid_t child, int status) { job_->on_end(child, status, listener); })) {
      if (!job_->is_running() && stage_ < Stage::aborting) {
        // Agents that are left have begun to stop their programs, on their own clocks.
        stage_ = Stage::aborting;
        deadline_ = Clock::now() + std::min(grace_, kOrphanGrace) + kLatency;
      }
      const int signal = signals_.wait(job_->readers(), deadline_);
      const Clock::time_point before = Clock::now();
      // The time that a slow reader takes is not the ranks'.
      if (job_->pump(listener) && stage_ == Stage::stopping && !ending_->was_stopped &&
          deadline_ != Clock::time_point::max())
        deadline_ += Clock::now() - before;
      on_signal(signal);
      if (Clock::now() >= deadline_ && !escalate()) break;
    }
    while (job_->pump(listener)) continue;
    return ending_.value_or(Ending{});
  }

 private:
  enum class Stage { running, stopping, aborting, killing };

  void say(const std::string& text) {
    write_all(STDERR_FILENO,
              fmt::format("{}lockstep: {}\n", job_->take_open_line() ? "\n" : "", text));
  }

  void on_notice(const Notice& notice) {
    if (notice.kind == Notice::Kind::failed) fail(notice.status, notice.text);
    if (notice.kind == Notice::Kind::joining) joined_.insert(notice.rank);
    if (notice.kind == Notice::Kind::done && !joined_.contains(notice.rank))
      early_exit_ = notice.rank;
    // The others would wait for it until their timeout.
    if (early_exit_ && !joined_.empty()) {
      fail(1, fmt::format("rank {} finished while rank {} waits in World. Every rank must make a "
                          "World, even one that has nothing to do.",
                          *early_exit_, *joined_.begin()));
    }
  }

  void on_signal(int signal) {
    if (signal == SIGUSR1 || signal == SIGUSR2 || signal == SIGCONT) job_->send(signal);
    if (signal == SIGTSTP) {
      job_->send(kSuspendSignal);
      raise(SIGSTOP);
    }
    if (signal != SIGINT && signal != SIGTERM && signal != SIGHUP) return;
    if (!ending_) {
      say(fmt::format("got SIG{}; stopping the job.", sigabbrev_np(signal)));
      return stop({.status = 128 + signal, .was_stopped = true},
                  signal == SIGINT ? kInterruptSignal : kStopSignal);
    }
    // `timeout` sends its signal twice, so only a second Ctrl-C cuts the grace period short.
    if (stage_ == Stage::stopping)
      deadline_ = std::min(deadline_, Clock::now() + (signal == SIGINT ? 0s : grace_ + kLatency));
    ending_->was_stopped = true;
  }

  void fail(int status, const std::string& text) {
    if (ending_) return;
    if (!text.empty()) say(text);
    stop({.status = status, .is_explained = text.empty()}, kAbortSignal);
  }

  void stop(Ending ending, int request) {
    ending_ = ending;
    if (stage_ != Stage::running) return;
    stage_ = Stage::stopping;
    deadline_ = job_->stop(request);
    if (deadline_ != Clock::time_point::max()) deadline_ += kLatency;
  }

  /// Takes the next step after a deadline. Returns false if there is none.
  bool escalate() {
    if (stage_ == Stage::killing) return false;
    stage_ = stage_ == Stage::stopping ? Stage::aborting : Stage::killing;
    stage_ == Stage::aborting ? job_->abort() : signal_descendants(SIGKILL);
    deadline_ = Clock::now() + kLastWait;
    return true;
  }

  Clock::duration grace_;
  Signals signals_{supervisor_signals()};
  std::unique_ptr<JobProcesses> job_;
  Stage stage_ = Stage::running;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::optional<Ending> ending_;
  std::set<int> joined_;
  /// A rank that ended without having joined the others.
  std::optional<int> early_exit_;
};

}  // namespace

Ending supervise(const LaunchSpec& spec,
                 const std::function<std::unique_ptr<JobProcesses>()>& start) {
  return Supervisor(spec, start).run();
}

}  // namespace lockstep::launch
