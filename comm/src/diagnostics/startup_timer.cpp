#include "comm/src/diagnostics/startup_timer.h"

#include <utility>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"
#include "comm/src/diagnostics/fatal_error.h"

namespace lockstep::detail {

using namespace std::chrono_literals;

Bootstrap::Deadline startup_deadline(std::optional<std::chrono::milliseconds> timeout,
                                     const CallSite& site, const std::string& remedy_if_alone) {
  // A short timeout is meant for calls. Loading LibTorch alone can take some seconds.
  constexpr Duration kShortestStart = 10s;
  const bool may_be_alone = !remedy_if_alone.empty();
  const Duration limit =
      std::max<Duration>(timeout.value_or(may_be_alone ? 45s : kDefaultTimeout), kShortestStart);
  const Duration overdue = may_be_alone ? 2s : std::min<Duration>(limit / 2, 30s);
  const std::string remedy =
      may_be_alone ? fmt::format(
                         " No launcher has started this process, so it may be alone. {} If the "
                         "others are only slow to start, set LOCKSTEP_TIMEOUT.",
                         remedy_if_alone)
                   : " Make the World first thing in main, on every rank, and check that the hosts "
                     "can reach each other.";
  return [=, has_warned = false](Duration waited) mutable {
    const auto complaint = [&](Duration time, std::string_view advice) {
      return Error::Details{Error::Kind::timeout,
                            {process_rank},
                            "World at " + describe(site),
                            fmt::format("waited {:g} s for the other ranks to make theirs.{}",
                                        seconds_in(time), advice)};
    };
    if (waited >= overdue && !std::exchange(has_warned, true))
      notify(summary_of(complaint(overdue, may_be_alone ? remedy : "")));
    if (waited >= limit) throw_error<CommunicationError>(complaint(limit, remedy));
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
