#pragma once

#include <unistd.h>

#include <csignal>
#include <cstdlib>

// Under `lockstep run`, an agent process watches each rank. This is how a rank tells it what only
// the rank knows. Both signals are ignored by default, so one that goes astray does no harm.

namespace lockstep::detail {

/// Holds the agent's process id.
inline constexpr const char* kAgentVariable = "LOCKSTEP_AGENT";

/// Where the launcher has started the ranks itself: "SIZE FILE", with the file of their store.
inline constexpr const char* kStoreVariable = "LOCKSTEP_STORE";

/// The rank is about to wait for all the others to start.
inline constexpr int kJoiningSignal = SIGWINCH;
/// The rank is about to fail, and the cause has been printed.
inline constexpr int kExplainedSignal = SIGURG;

/// The first call takes the agent for this process, so that the rank's children cannot speak for
/// it.
inline void signal_agent(int signal) {
  static const pid_t rank = getpid();
  static const pid_t agent = [] {
    const char* text = std::getenv(kAgentVariable);
    const auto id = static_cast<pid_t>(text != nullptr ? std::strtol(text, nullptr, 10) : 0);
    unsetenv(kAgentVariable);
    return id;
  }();
  if (agent > 1 && getpid() == rank) kill(agent, signal);
}

/// Set where the launcher would start the job again by mpirun, should a rank end with this status
/// after `kExplainedSignal`.
inline constexpr const char* kFallbackVariable = "LOCKSTEP_MPIRUN_FALLBACK";
inline constexpr int kNeedsMpirunStatus = 79;

/// Does not return if the launcher will.
inline void ask_for_mpirun() {
  if (std::getenv(kFallbackVariable) == nullptr) return;
  signal_agent(kExplainedSignal);
  std::_Exit(kNeedsMpirunStatus);
}

}  // namespace lockstep::detail
