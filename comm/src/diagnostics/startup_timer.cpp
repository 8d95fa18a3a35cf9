#include "comm/src/diagnostics/startup_timer.h"

#include <utility>

#include <fmt/format.h>

#include "comm/src/diagnostics/fatal_error.h"
#include "comm/src/util/errors.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {

using namespace std::chrono_literals;

Bootstrap::Deadline startup_deadline(std::chrono::milliseconds timeout, const CallSite& site) {
  // A short timeout is meant for calls. Loading LibTorch alone can take some seconds.
  const Duration limit = std::max<Duration>(timeout, 10s);
  const Duration overdue = std::min<Duration>(limit / 2, 30s);
  return [=, has_warned = false](Duration waited) mutable {
    const auto complaint = [&](Duration time, std::string_view remedy) {
      return Error::Details{Error::Kind::timeout,
                            {process_rank},
                            "World at " + describe(site),
                            fmt::format("waited {:g} s for the other ranks to make theirs.{}",
                                        seconds_in(time), remedy)};
    };
    if (waited >= overdue && !std::exchange(has_warned, true))
      notify(summary_of(complaint(overdue, "")));
    if (waited < limit) return;
    throw_error<CommunicationError>(complaint(
        limit,
        " Make the World first thing in main, on every rank, and check that the hosts can "
        "reach each other."));
  };
}

std::jthread enforce_on_thread(Bootstrap::Deadline deadline) {
  return std::jthread([deadline = std::move(deadline)](const std::stop_token& started) {
    is_background_thread = true;
    try {
      poll_until([&] { return started.stop_requested(); }, deadline);
    } catch (const Error& error) {
      exit_with_error(error);
    }
  });
}

}  // namespace lockstep::detail
