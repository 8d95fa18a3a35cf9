#include "comm/src/diagnostics/startup_timer.h"

#include <utility>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"
#include "comm/src/diagnostics/fatal_error.h"

namespace lockstep::detail {

using namespace std::chrono_literals;

namespace {

/// A short timeout is meant for calls. Loading LibTorch alone can take some seconds.
constexpr Duration kShortestStart = 10s;

Bootstrap::Deadline deadline_with_warning(Duration overdue, const std::string& hint, Duration limit,
                                          const std::string& remedy, const CallSite& site) {
  return [=, has_warned = false](Duration waited) mutable {
    const auto complaint = [&](Duration time, std::string_view advice) {
      return Error::Details{Error::Kind::timeout,
                            {process_rank},
                            "World at " + describe(site),
                            fmt::format("waited {:g} s for the other ranks to make theirs.{}",
                                        seconds_in(time), advice)};
    };
    if (waited >= overdue && !std::exchange(has_warned, true))
      notify(summary_of(complaint(overdue, hint)));
    if (waited >= limit) throw_error<CommunicationError>(complaint(limit, remedy));
  };
}

}  // namespace

Bootstrap::Deadline startup_deadline(std::chrono::milliseconds timeout, const CallSite& site) {
  const Duration limit = std::max<Duration>(timeout, kShortestStart);
  return deadline_with_warning(std::min<Duration>(limit / 2, 30s), "", limit,
                               " Make the World first thing in main, on every rank, and check that "
                               "the hosts can reach each other.",
                               site);
}

Bootstrap::Deadline deadline_without_launcher(std::optional<std::chrono::milliseconds> timeout,
                                              const CallSite& site, const std::string& remedy) {
  const std::string advice = fmt::format(
      " No launcher has started this process, so it may be alone. {} If the others are only slow "
      "to start, set LOCKSTEP_TIMEOUT.",
      remedy);
  return deadline_with_warning(
      2s, advice, std::max<Duration>(timeout.value_or(45s), kShortestStart), advice, site);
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
