#pragma once

#include <string>

namespace lockstep::launch {

/// The absolute path of a program, found as a shell would. Throws, in one line, if it cannot run.
std::string locate_program(const std::string& name);

/// Whether a program names MPI among its own libraries, and so may call it.
bool links_mpi(const std::string& path);

}  // namespace lockstep::launch
