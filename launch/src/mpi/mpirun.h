#pragma once

#include "launch/src/run/job_processes.h"

namespace lockstep::launch {

/// Whether this build has MPI, and its `mpirun` can be found.
bool has_mpi();

/// The `mpirun` command that starts `program` on each rank. `variables` name what travels to other
/// hosts, beside the settings of NCCL, LibTorch and Lockstep. Throws, in one line, if `mpirun`
/// cannot be found.
Arguments mpirun_command(const Placement& placement, const Arguments& program,
                         const Arguments& variables = {});

/// The hidden first argument that makes `lockstep` a rank's stand-in.
inline constexpr std::string_view kRankCommand = "as-rank";

/// The `mpirun` command that starts a stand-in for each rank. `variables` travel to other hosts.
Arguments mpirun_job_command(const LaunchSpec& spec, const Arguments& variables);

std::unique_ptr<JobProcesses> start_by_mpirun(const LaunchSpec& spec, const Arguments& variables);

/// What mpirun starts in place of a rank's program, with the `words` after `kRankCommand`. mpirun
/// ends a job by killing its ranks outright, so the agent is this process's child, out of its
/// reach.
int stand_in_for_rank(const Arguments& words);

}  // namespace lockstep::launch
