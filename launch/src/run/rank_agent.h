#pragma once

#include "launch/src/run/protocol.h"

namespace lockstep::launch {

/// The signals that an agent acts on. SIGPIPE is among them to have no effect.
const std::vector<int>& agent_signals();

/// Makes this process a rank's agent, and returns the program's exit status. The agent starts the
/// program, passes its output on, writes to `notices` how it ended, and sees to it that the program
/// and its children get SIGTERM first and are gone in the end, even if the launcher is killed.
int run_agent(const LaunchSpec& spec, int rank, int notices);

}  // namespace lockstep::launch
