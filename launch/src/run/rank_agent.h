#pragma once

#include "launch/src/run/protocol.h"

namespace lockstep::launch {

/// What mpirun starts in place of a rank's program. Returns the program's exit status.
///
/// mpirun ends a job by killing its ranks outright. So this process only stands in: its child, the
/// keeper, is out of mpirun's reach, starts the program, says how it ended, and sees to it that the
/// program and its children get SIGTERM first and are gone in the end.
int stand_in_for_rank(const LaunchSpec& spec);

}  // namespace lockstep::launch
