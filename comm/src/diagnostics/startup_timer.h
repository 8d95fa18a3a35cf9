#pragma once

#include <thread>

#include <lockstep/call_site.h>

#include "comm/src/bootstrap/bootstrap.h"

namespace lockstep::detail {

/// A deadline for the other ranks to make their `World`, with one warning before it.
Bootstrap::Deadline startup_deadline(std::chrono::milliseconds timeout, const CallSite& site);

/// The same where no launcher vouches that they exist, and so much shorter, unless the user has
/// chosen a `timeout`. `remedy` ends the warning and the error.
Bootstrap::Deadline deadline_without_launcher(std::optional<std::chrono::milliseconds> timeout,
                                              const CallSite& site, const std::string& remedy);

/// For a start that blocks and cannot be left, as MPI's does. Unless the thread is destroyed in
/// time, it ends the process with the deadline's error.
[[nodiscard]] std::jthread enforce_on_thread(Bootstrap::Deadline deadline);

}  // namespace lockstep::detail
