#include "launch/src/run/rank_agent.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <thread>

#include <fmt/format.h>

#include "comm/internal/launcher/agent_signals.h"
#include "launch/src/run/environment.h"
#include "launch/src/run/relay.h"

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;
using namespace detail;

/// How long a process that got SIGKILL may take to go. One that is stuck in a driver never does.
constexpr Clock::duration kTimeToDie = 1s;

/// Open MPI ends a rank with this status when a rank on another host dies in mid-message. That
/// one's notice has further to go, and must come first.
constexpr int kLostPeerStatus = 14;
constexpr Clock::duration kTimeForTheCause = 500ms;

/// mpirun takes all that a rank writes into memory, however slowly it is read. So after this much,
/// an agent waits until the supervisor has passed it on.
constexpr std::size_t kMostUnreadBytes = 1 << 20;

std::string describe_end(int wait_status) {
  if (!WIFSIGNALED(wait_status))
    return fmt::format("exited with status {}.", WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  const char* name = sigabbrev_np(signal);
  return fmt::format(
      "was killed by {} ({}).{}",
      name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal),
      strsignal(signal),
      signal == SIGKILL ? " Unless somebody sent that, the host or its container ran "
                          "out of memory: see dmesg, and use smaller batches or "
                          "fewer ranks."
                        : "");
}

Descriptor open_log(const std::filesystem::path& folder, int rank) {
  if (folder.empty()) return Descriptor();
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string path = folder / fmt::format("rank-{}.log", rank);
  return take_descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666),
                         fmt::format("write {} on {}", path, own_host_name()));
}

class RankAgent {
 public:
  RankAgent(const LaunchSpec& spec, const RankInfo& info, int notices)
      : spec_(spec),
        notices_(notices),
        info_(info),
        grace_(spec.grace()),
        log_(open_log(spec.log_dir, info.rank)) {
    if (spec.tag_output || log_.get() >= 0 || is_under_mpirun()) {
      const std::string tag = spec.tag_output ? fmt::format("[rank {}] ", info.rank) : "";
      for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
        relays_.emplace_back(stream, tag, log_.get());
    } else if (isatty(STDOUT_FILENO) == 0) {
      // The program would hold back its lines, and lose them if it is stopped.
      relays_.emplace_back(STDOUT_FILENO, "", -1);
    }
    adopt_orphans();
    setenv(kAgentVariable, std::to_string(getpid()).c_str(), /*overwrite=*/1);
    program_ = start_child(SIGKILL, [&]() -> int {
      setpgid(0, 0);
      block_signals({});
      // A script's background job has it ignored, and Python would then raise no KeyboardInterrupt.
      std::signal(SIGINT, SIG_DFL);
      for (const Relay& relay : relays_) relay.connect();
      prepare_rank(spec, info);
      replace_process(spec.program);
    });
    for (Relay& relay : relays_) relay.release_writer();
  }

  int run() {
    while (reap()) {
      if (Clock::now() >= kill_time_) {
        if (Clock::now() - kill_time_ > kTimeToDie) break;
        signal_descendants(SIGKILL);
      }
      listen(std::max(kill_time_, Clock::now() + 10ms));
    }
    for (Relay& relay : relays_) relay.flush();
    report_output_errors();
    tell({.kind = Notice::Kind::done, .status = status_});
    if (!is_under_mpirun()) return status_;
    // mpirun carries the two streams apart, and the supervisor waits for the end of each.
    write_all(STDOUT_FILENO, encode({.kind = Notice::Kind::done, .rank = info_.rank}, spec_.token));
    // A bad exit makes mpirun kill the other ranks at once, and print a long message after the
    // cause. So leave it to the supervisor to end the job, unless the supervisor is out of reach.
    const Clock::time_point end = Clock::now();
    const auto deadline = [&] { return end + (is_stopping_ ? grace_ + 1min : 2s); };
    while ((status_ != 0 || is_stopping_) && !is_orphan() && Clock::now() < deadline())
      listen(deadline());
    return status_;
  }

 private:
  [[nodiscard]] bool is_under_mpirun() const { return spec_.store_file.empty(); }
  [[nodiscard]] bool is_orphan() const { return getppid() != parent_; }

  void tell(Notice notice) const {
    notice.rank = info_.rank;
    write_all(notices_, encode(notice, spec_.token));
  }

  [[nodiscard]] bool is_paused() const {
    return is_under_mpirun() && unread_bytes_ >= kMostUnreadBytes;
  }

  void pump() {
    for (Relay& relay : relays_) {
      if (is_paused()) return;
      unread_bytes_ += relay.pump();
      if (is_paused())
        write_all(relay.stream(), encode({.kind = Notice::Kind::paused}, spec_.token));
    }
  }

  void report_output_errors() {
    for (const Relay& relay : relays_) {
      if (relay.error() != 0 && !std::exchange(has_lost_output_, true))
        tell(output_failure(relay.error()));
    }
  }

  /// Returns the signal that it acted on, or 0.
  int listen(Clock::time_point deadline) {
    std::vector<int> readers;
    readers.reserve(relays_.size());
    for (const Relay& relay : relays_) readers.push_back(is_paused() ? -1 : relay.reader());
    const int signal = signals_.wait(readers, deadline);
    if (signal == SIGCONT && is_paused()) unread_bytes_ = 0;
    pump();
    report_output_errors();

    if (signal == kJoiningSignal) {
      tell({.kind = Notice::Kind::joining});
    } else if (signal == kExplainedSignal) {
      is_explained_ = true;
    } else if (signal == SIGUSR1 || signal == SIGUSR2) {
      if (!has_ended_) kill(-program_, signal);
    } else if (signal == kSuspendSignal || signal == SIGCONT) {
      if (std::exchange(is_suspended_, signal != SIGCONT) || is_suspended_)
        signal_descendants(is_suspended_ ? SIGSTOP : SIGCONT);
    } else if (signal == kAbortSignal) {
      terminate(std::min(grace_, kGraceAfterFailure));
    } else if (is_orphan()) {
      terminate(std::min(grace_, is_stopping_ ? kGraceAfterFailure : kOrphanGrace));
    } else if (signal == SIGINT || signal == kInterruptSignal) {
      is_stopping_ = is_stopping_ || signal == kInterruptSignal;
      terminate(grace_, SIGINT);
    } else if (signal == SIGTERM || signal == SIGHUP || signal == kStopSignal) {
      is_stopping_ = is_stopping_ || signal == kStopSignal;
      terminate(grace_);
    }
    return signal;
  }

  void terminate(Clock::duration grace, int signal = SIGTERM) {
    if (!term_time_) {
      term_time_ = Clock::now();
      signal_descendants(signal);
      signal_descendants(SIGCONT);
    }
    kill_time_ = std::min(kill_time_, *term_time_ + grace);
  }

  /// Returns whether the program or any of its children is left.
  bool reap() {
    std::optional<int> wait_status;
    const bool has_more = reap_children([&](pid_t child, int status) {
      if (child == program_) wait_status = status;
    });
    if (wait_status) {
      has_ended_ = true;
      report_end(*wait_status);
      if (has_more) {
        // Children may have outlived the first signal, as a loader's workers do for their rank's
        // sake.
        if (term_time_) signal_descendants(SIGTERM);
        terminate(grace_);
      }
    }
    return has_more;
  }

  void report_end(int wait_status) {
    // The program's last signals and output come before its end.
    while (listen(Clock::now()) != 0) continue;
    for (Relay& relay : relays_) relay.flush();
    status_ = exit_code_of(wait_status);
    // A program that this agent has told to end is not the cause of anything.
    if (term_time_ || (status_ == 0 && !is_explained_)) return;
    if (status_ == kLostPeerStatus && is_under_mpirun())
      std::this_thread::sleep_for(kTimeForTheCause);

    status_ = std::max(status_, 1);
    const std::string text =
        fmt::format("rank {}, on {}, {}", info_.rank, own_host_name(), describe_end(wait_status));
    if (log_.get() >= 0) write_all(log_.get(), fmt::format("lockstep: {}\n", text));
    const bool is_news = !is_explained_ || WIFSIGNALED(wait_status);
    tell({.kind = Notice::Kind::failed, .status = status_, .text = is_news ? text : ""});
  }

  const pid_t parent_ = getppid();
  const LaunchSpec& spec_;
  int notices_;
  RankInfo info_;
  Clock::duration grace_;
  Signals signals_{agent_signals()};
  Descriptor log_;
  std::vector<Relay> relays_;
  pid_t program_ = 0;
  bool has_ended_ = false;
  bool is_explained_ = false;
  bool is_stopping_ = false;
  bool has_lost_output_ = false;
  bool is_suspended_ = false;
  std::size_t unread_bytes_ = 0;
  int status_ = 0;
  std::optional<Clock::time_point> term_time_;
  Clock::time_point kill_time_ = Clock::time_point::max();
};

}  // namespace

const std::vector<int>& agent_signals() {
  static const std::vector<int> signals{
      SIGCHLD,        SIGTERM,      SIGINT,         SIGHUP,          SIGUSR1,
      SIGUSR2,        SIGCONT,      SIGPIPE,        kStopSignal,     kInterruptSignal,
      kSuspendSignal, kAbortSignal, kJoiningSignal, kExplainedSignal};
  return signals;
}

int run_agent(const LaunchSpec& spec, int rank, int notices) {
  return RankAgent(spec, rank_info_of(rank, spec.placement), notices).run();
}

}  // namespace lockstep::launch
