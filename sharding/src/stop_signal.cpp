#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

#include <lockstep/stop_signal.h>

#include "comm/internal/group.h"

namespace lockstep {
namespace {

std::atomic<unsigned> signals_received = 0;
static_assert(decltype(signals_received)::is_always_lock_free, "a signal handler uses it");

/// Objects may end in any order, so the first installs the handler and the last removes it.
std::mutex handler_mutex;
int listeners = 0;
struct sigaction displaced_term{};
struct sigaction displaced_interrupt{};
std::atomic<bool> was_interrupted = false;
std::atomic<pid_t> listening_process = 0;

void on_signal(int number, siginfo_t* info, void* /*context*/) {
  ++signals_received;
  // A second Ctrl-C does what it always did. A forked child inherits this handler, but its parent
  // must still be able to end it.
  const bool is_meant = getpid() == listening_process
                            ? number == SIGINT && was_interrupted.exchange(true)
                            : info->si_pid == getppid();
  if (!is_meant) return;
  sigaction(number, number == SIGINT ? &displaced_interrupt : &displaced_term, nullptr);
  raise(number);
}

}  // namespace

StopSignal::StopSignal(const Group& group) : group_(group), signals_at_start_(signals_received) {
  const std::scoped_lock lock(handler_mutex);
  if (listeners++ > 0) return;
  struct sigaction action{};
  listening_process = getpid();
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  was_interrupted = false;
  sigaction(SIGTERM, &action, &displaced_term);
  sigaction(SIGINT, &action, &displaced_interrupt);
}

StopSignal::~StopSignal() {
  const std::scoped_lock lock(handler_mutex);
  if (--listeners > 0) return;
  sigaction(SIGTERM, &displaced_term, nullptr);
  sigaction(SIGINT, &displaced_interrupt, nullptr);
}

bool StopSignal::requested(CallSite site) const {
  detail::CollectiveCall call{.operation = "StopSignal::requested", .site = std::move(site)};
  call.header.count = signals_received != signals_at_start_ ? 1 : 0;
  return detail::CheckedGroup::of(group_).check(call).count > 0;
}

}  // namespace lockstep
