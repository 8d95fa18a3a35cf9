#pragma once

#include <csignal>
#include <cstdlib>

// Under `lockstep run`, an agent process watches each rank. This is how a rank tells it what only
// the rank knows. Both signals are ignored by default, so one that goes astray does no harm.

namespace lockstep::detail {

/// Holds the agent's process id.
inline constexpr const char* kAgentVariable = "LOCKSTEP_AGENT";

/// The rank is about to wait for all the others to start.
inline constexpr int kJoiningSignal = SIGWINCH;
/// The rank is about to fail, and the cause has been printed.
inline constexpr int kExplainedSignal = SIGURG;

inline void signal_agent(int signal) {
  const char* text = std::getenv(kAgentVariable);
  const auto agent = static_cast<pid_t>(text != nullptr ? std::strtol(text, nullptr, 10) : 0);
  if (agent > 1) kill(agent, signal);
}

}  // namespace lockstep::detail
