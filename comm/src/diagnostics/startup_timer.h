#pragma once

#include <thread>

#include <lockstep/call_site.h>

#include "comm/src/diagnostics/waiter.h"

namespace lockstep::detail {

/// Watches over the start of a job, where MPI blocks until every rank has come. Such a call cannot
/// be left, so unless the alarm is destroyed in time, it ends the process with a message.
[[nodiscard]] std::jthread start_startup_timer(const TimeoutPolicy& timeouts, const CallSite& site);

}  // namespace lockstep::detail
