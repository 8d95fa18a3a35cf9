#pragma once

#include <string>
#include <vector>

namespace lockstep::launch {

using Arguments = std::vector<std::string>;

/// The `mpirun` command that starts `ranks` copies of a program on this machine. Throws, in one
/// line, if the program or `mpirun` cannot be found.
Arguments mpirun_command(int ranks, Arguments program);

/// The path of one of the programs that `lockstep` starts as ranks. They link LibTorch, so that
/// `lockstep` itself need not.
std::string helper_path(const std::string& name);

/// Becomes `command`. Throws if that fails.
[[noreturn]] void replace_process(const Arguments& command);

}  // namespace lockstep::launch
