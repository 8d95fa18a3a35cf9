#include "comm/src/diagnostics/startup_timer.h"

#include <condition_variable>
#include <cstdlib>
#include <mutex>

#include <fmt/format.h>

#include <lockstep/error.h>

#include "comm/src/diagnostics/fatal_error.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {

std::jthread start_startup_timer(const TimeoutPolicy& timeouts, const CallSite& site) {
  using namespace std::chrono_literals;
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (rank == nullptr) rank = std::getenv("PMIX_RANK");
  if (rank == nullptr) return {};

  const std::string who = fmt::format("rank {}, in World at {}", rank, describe(site.where));
  // A short timeout is meant for calls. Loading LibTorch alone can take some seconds.
  const auto limit = std::max<std::chrono::milliseconds>(timeouts.limit(), 10s);
  const auto overdue = std::min<std::chrono::milliseconds>(limit / 2, 30s);
  return std::jthread([=](const std::stop_token& started) {
    const auto lasts = [&](std::chrono::milliseconds time) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any().wait_for(lock, started, time, [] { return false; });
      return !started.stop_requested();
    };
    const auto complaint = [&](std::chrono::duration<double> waited) {
      return fmt::format("{}: waited {:g} s for the other ranks to make theirs.", who,
                         waited.count());
    };
    if (!lasts(overdue)) return;
    notify(complaint(overdue));
    if (!lasts(limit - overdue)) return;
    exit_with_error(
        CommunicationError(complaint(limit) +
                           " Make the World first thing in main, on every rank, and check that the "
                           "hosts can reach each other."));
  });
}

}  // namespace lockstep::detail
