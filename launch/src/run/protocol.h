#pragma once

#include <csignal>
#include <functional>
#include <string>
#include <string_view>

#include "launch/src/hosts.h"
#include "launch/src/processes.h"

// How the supervisor of a job and the agents of its ranks talk: requests go down as signals, and
// notices come up as marked lines.
//
//   lockstep run ── agent ── the program, and its children
//   lockstep run ── mpirun ── stand-in ── agent ── the program, and its children

namespace lockstep::launch {

/// mpirun passes these on. On SIGTERM it would end the job with no time to save, and on SIGTSTP it
/// would stop only the stand-in.
inline constexpr int kStopSignal = SIGALRM;
/// As `kStopSignal`, for Ctrl-C, which the program is to get as SIGINT.
inline constexpr int kInterruptSignal = SIGVTALRM;
inline constexpr int kSuspendSignal = SIGABRT;
/// As `kStopSignal`, after a failure. mpirun is ended instead.
inline constexpr int kAbortSignal = SIGQUIT;

/// The longest grace period once a rank has failed: the others cannot save anything without it.
inline constexpr Clock::duration kGraceAfterFailure = std::chrono::seconds(1);
/// The longest once the launcher is gone.
inline constexpr Clock::duration kOrphanGrace = std::chrono::seconds(3);

struct LaunchSpec {
  Placement placement;
  std::string master_address;
  int master_port = 0;
  /// How often the job has been started before.
  int restarts = 0;
  /// The time between SIGTERM and SIGKILL.
  double grace_seconds = 0;
  bool tag_output = false;
  /// Marks this job's notices, so that no output can pass for one.
  std::string token{};
  /// The file through which the ranks find each other; empty under mpirun.
  std::string store_file{};
  /// Empty for no logs.
  std::string log_dir{};
  Arguments program{};

  [[nodiscard]] Clock::duration grace() const {
    return std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(grace_seconds));
  }
};

struct Notice {
  enum class Kind : char {
    joining = 'J',  ///< The program waits for all the other ranks to start.
    paused = 'P',   ///< Under mpirun: no more output comes before a SIGCONT.
    failed = 'F',   ///< The program has ended badly.
    done = 'D',     ///< The program and all its children are gone.
  };

  Kind kind;
  int rank = 0;
  int status = 0;
  /// What to tell the user; empty if the program has said it.
  std::string text{};
};

std::string encode(const Notice& notice, std::string_view token = {});

/// The failure of a job whose output could not be written, for this `errno`. A reader that has left
/// ends it without a word, as it ends any program in a pipeline.
Notice output_failure(int error);

/// Separates notices from the output around them.
class NoticeReader {
 public:
  explicit NoticeReader(std::string_view token = {});

  /// Takes the next piece of a stream, and returns the part that is for the user.
  std::string feed(std::string_view piece, const std::function<void(const Notice&)>& on_notice);

  /// What was held back, since it might have been the start of a notice.
  [[nodiscard]] const std::string& rest() const { return held_; }

 private:
  std::string mark_;
  std::string held_;
};

}  // namespace lockstep::launch
