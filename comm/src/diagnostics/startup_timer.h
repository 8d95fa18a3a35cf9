#pragma once

#include <thread>

#include <lockstep/call_site.h>

#include "comm/src/bootstrap/bootstrap.h"

namespace lockstep::detail {

inline constexpr std::chrono::minutes kDefaultTimeout(10);

/// A deadline for the other ranks to make their `World`, with one warning before it. Where no
/// launcher vouches that they exist, `remedy_if_alone` is not empty, and ends the warning and the
/// error. The deadline is then much shorter, unless the user has chosen a `timeout`.
Bootstrap::Deadline startup_deadline(std::optional<std::chrono::milliseconds> timeout,
                                     const CallSite& site, const std::string& remedy_if_alone = "");

/// For a start that blocks and cannot be left, as MPI's does. Unless the thread is destroyed in
/// time, it ends the process with the deadline's error.
[[nodiscard]] std::jthread enforce_on_thread(Bootstrap::Deadline deadline);

}  // namespace lockstep::detail
