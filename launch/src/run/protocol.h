#pragma once

#include <csignal>
#include <functional>
#include <string>
#include <string_view>

#include "launch/src/hosts.h"
#include "launch/src/processes.h"

// How the supervisor of a job and the keepers of its ranks talk. All of it goes through mpirun,
// which reaches every host:
//
//   lockstep run ── mpirun ── stand-in ── keeper ── the program, and its children
//
//   orders    down, as the stand-in's arguments
//   stop      down, as a signal that mpirun passes on
//   notices   up, as marked lines among standard error

namespace lockstep::launch {

/// The hidden first argument that makes `lockstep` a rank's stand-in.
inline constexpr std::string_view kRankCommand = "as-rank";

/// Asks for a rank to be stopped. On SIGTERM, mpirun would end the job with no time to save.
inline constexpr int kStopSignal = SIGALRM;

/// The longest grace period once a rank has failed: the others cannot save anything without it.
inline constexpr Clock::duration kGraceAfterFailure = std::chrono::seconds(1);
/// The longest once mpirun is gone, and with it the ranks' output.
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
  /// Empty for no logs.
  std::string log_dir{};
  Arguments program{};

  [[nodiscard]] Clock::duration grace() const {
    return std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(grace_seconds));
  }
};

/// Words that mpirun passes on untouched, whatever the program's arguments look like.
Arguments encode(const LaunchSpec& spec);
LaunchSpec decode_spec(const Arguments& words);

struct Notice {
  enum class Kind : char {
    joining = 'J',  ///< The program waits for all the other ranks to start.
    failed = 'F',   ///< The program has ended badly.
    done = 'D',     ///< The program and all its children are gone.
  };

  Kind kind;
  int rank = 0;
  int status = 0;
  /// What to tell the user; empty if the program has said it.
  std::string text{};
};

std::string encode(const Notice& notice);

/// Separates notices from the output around them.
class NoticeReader {
 public:
  /// Takes the next piece of standard error, and returns the part that is for the user.
  std::string feed(std::string_view piece, const std::function<void(const Notice&)>& on_notice);

  /// What was held back, since it might have been the start of a notice.
  [[nodiscard]] const std::string& rest() const { return held_; }

 private:
  std::string held_;
};

}  // namespace lockstep::launch
