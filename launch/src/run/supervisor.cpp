#include "launch/src/run/supervisor.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>

#include <fmt/format.h>

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;

/// How long mpirun may take to end a job, and a killed process to go.
constexpr Clock::duration kLastWait = 1s;

bool is_ignored(int signal) {
  struct sigaction action{};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

class Supervisor {
 public:
  Supervisor(const Arguments& command, const LaunchSpec& spec)
      : ranks_(count_ranks(spec.placement)),
        grace_(spec.grace()),
        abort_signal_(is_ignored(SIGHUP) ? SIGINT : SIGHUP) {
    Channel errors = make_pipe();
    adopt_orphans();
    mpirun_ = start_child(abort_signal_, [&]() -> int {
      // A terminal or a scheduler signals mpirun too, which would cut the grace period short. So it
      // hears only one of the three signals that end it: one that is not meant to be survived.
      block_signals({SIGTERM, abort_signal_ == SIGHUP ? SIGINT : SIGHUP});
      dup2(errors.writer.get(), STDERR_FILENO);
      replace_process(command);
    });
    errors_ = std::move(errors.reader);
  }

  Ending run() {
    while (reap_children([this](pid_t child, int status) { on_end(child, status); })) {
      const int signal = signals_.wait({errors_.get()}, deadline_);
      pump();
      on_signal(signal);
      if (Clock::now() >= deadline_ && !escalate()) break;
    }
    while (pump()) continue;
    write_all(STDERR_FILENO, reader_.rest());
    if (!ending_ && mpirun_status_ != 0) {
      fail(mpirun_status_,
           done_.empty() && joined_.empty()
               ? "mpirun could not start the job. `lockstep run --dry-run` shows its command."
               : fmt::format("mpirun ended the job with status {}: a host was lost, or a rank left "
                             "without ending its World.",
                             mpirun_status_));
    }
    return ending_.value_or(Ending{});
  }

 private:
  enum class Stage { running, stopping, aborting, killing };

  /// Returns false if nothing had come.
  bool pump() {
    const std::string piece = read_some(errors_);
    std::vector<Notice> notices;
    const std::string output =
        reader_.feed(piece, [&](const Notice& each) { notices.push_back(each); });
    write_all(STDERR_FILENO, output);
    if (!output.empty()) is_mid_line_ = output.back() != '\n';
    for (const Notice& notice : notices) on_notice(notice);
    return !piece.empty();
  }

  void say(const std::string& text) {
    const char* line_break = std::exchange(is_mid_line_, false) ? "\n" : "";
    write_all(STDERR_FILENO, fmt::format("{}lockstep: {}\n", line_break, text));
  }

  void on_notice(const Notice& notice) {
    if (notice.kind == Notice::Kind::failed) fail(notice.status, notice.text);
    if (notice.kind == Notice::Kind::joining) joined_.insert(notice.rank);
    if (notice.kind == Notice::Kind::done) {
      done_.insert(notice.rank);
      if (!joined_.contains(notice.rank)) early_exit_ = notice.rank;
    }
    // MPI itself would wait for ever.
    if (early_exit_ && !joined_.empty()) {
      fail(1, fmt::format(
                  "rank {} finished while rank {} waits in World. Every rank must make a World, "
                  "even one that has nothing to do.",
                  *early_exit_, *joined_.begin()));
    }
    if (stage_ == Stage::stopping && std::ssize(done_) == ranks_) deadline_ = Clock::now() + 20ms;
  }

  void on_signal(int signal) {
    if (signal == SIGUSR1 || signal == SIGUSR2) signal_mpirun(signal);
    if (signal != SIGINT && signal != SIGTERM && signal != SIGHUP) return;
    // `timeout` sends its signal twice, so only a second Ctrl-C is taken for impatience.
    if (signal == SIGINT && stage_ == Stage::stopping) deadline_ = Clock::now();
    if (ending_) {
      ending_->was_stopped = true;
      return;
    }
    say(fmt::format("got SIG{}; stopping the job.", sigabbrev_np(signal)));
    stop({.status = 128 + signal, .was_stopped = true}, grace_);
  }

  void on_end(pid_t child, int wait_status) {
    if (child != mpirun_) return;
    mpirun_ = 0;
    mpirun_status_ = exit_code_of(wait_status);
    // Keepers that are left have begun to stop their programs, on their own clocks.
    if (stage_ < Stage::aborting) deadline_ = Clock::now() + std::min(grace_, kOrphanGrace) + 200ms;
    stage_ = std::max(stage_, Stage::aborting);
  }

  void fail(int status, const std::string& text) {
    if (ending_) return;
    if (!text.empty()) say(text);
    stop({.status = status}, std::min(grace_, kGraceAfterFailure));
  }

  void stop(Ending ending, Clock::duration grace) {
    ending_ = ending;
    if (stage_ != Stage::running) return;
    stage_ = Stage::stopping;
    deadline_ = Clock::now() + grace + 200ms;
    signal_mpirun(kStopSignal);
  }

  /// Takes the next step after a deadline. Returns false if there is none.
  bool escalate() {
    if (stage_ == Stage::killing) return false;
    stage_ = stage_ == Stage::stopping ? Stage::aborting : Stage::killing;
    stage_ == Stage::aborting ? signal_mpirun(abort_signal_) : signal_descendants(SIGKILL);
    deadline_ = Clock::now() + kLastWait;
    return true;
  }

  void signal_mpirun(int signal) const {
    if (mpirun_ > 0) kill(mpirun_, signal);
  }

  static std::vector<int> heard_signals() {
    // A script's background job has SIGINT ignored, but whoever sends it one means it.
    std::vector<int> signals{SIGCHLD, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGPIPE};
    if (!is_ignored(SIGHUP)) signals.push_back(SIGHUP);
    return signals;
  }

  int ranks_;
  Clock::duration grace_;
  int abort_signal_;
  Signals signals_{heard_signals()};
  pid_t mpirun_ = 0;
  int mpirun_status_ = 0;
  Descriptor errors_;
  NoticeReader reader_;
  bool is_mid_line_ = false;

  Stage stage_ = Stage::running;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::optional<Ending> ending_;
  std::set<int> joined_;
  std::set<int> done_;
  /// A rank that ended without having joined the others.
  std::optional<int> early_exit_;
};

}  // namespace

Ending supervise(const Arguments& mpirun, const LaunchSpec& spec) {
  return Supervisor(mpirun, spec).run();
}

}  // namespace lockstep::launch
