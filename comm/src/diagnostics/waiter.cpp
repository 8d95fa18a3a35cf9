#include "comm/src/diagnostics/waiter.h"

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"
#include "comm/src/diagnostics/timeline.h"

namespace lockstep::detail {
namespace {

constexpr int kSpins = 200;
/// A check tells the other ranks of a device failure, but its cause may be that one will not come.
constexpr std::chrono::seconds kTimeToShareFailure(1);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

std::string Waiter::Call::describe() const {
  return operation.empty() ? "" : CollectiveCall{.operation = operation, .site = site}.describe();
}

void Waiter::enter(const CollectiveCall& call) {
  if (!job_.process.is_this_one()) {
    throw_locally(call.describe(),
                  "a forked child of the rank made the call. Only the process that made the World "
                  "can use its groups.");
  }
  if (closed_) {
    throw_locally(call.describe(),
                  "a group was called after its World was destroyed. Keep the World alive for as "
                  "long as its groups are in use.");
  }
  if (failure_) {
    job_.device_failure.note_thrown();
    throw_error<CommunicationError>({failure_->kind,
                                     {ranks_.world_rank()},
                                     call.describe(),
                                     "the group failed earlier:\n" + summary_of(*failure_)});
  }
  std::swap(call_, previous_call_);
  call_.operation = call.operation;
  call_.site = call.site;
  call_.is_final = call.header.has(CheckHeader::finished);
  if (!is_background_thread) job_.hang_detector.last_calls().note(call);
}

void Waiter::wait(For what, const std::function<bool()>& ready, const Absent& absent) {
  for (int spins = job_.timeouts.may_spin ? kSpins : 0; spins > 0; --spins) {
    if (ready()) return;
    relax();
  }
  std::optional<Span> span;
  if (what != For::data) span.emplace(Span::waiting, call_.operation, &call_.site);
  std::optional<HangDetector::ActiveWait> active;
  Duration untimed{};
  const auto on_long_wait = [&](Duration waited) {
    if (closed_)
      fail(Error::Kind::backend, "the group was destroyed while the call was under way.");
    if (job_.device_failure.has_occurred() && waited >= kTimeToShareFailure)
      fail(Error::Kind::backend, job_.device_failure.reason());
    if (is_awaited_ && !is_awaited_()) untimed = waited;
    waited -= untimed;
    if (!active) {
      active.emplace(job_.hang_detector,
                     Wait{.group = ranks_.id(),
                          .call = call_.describe(),
                          .is_check = what != For::data,
                          .blocks_rank = what == For::check,
                          .is_final = call_.is_final,
                          .peer = peer_},
                     ranks_.members(), previous_call_.describe());
    }
    if (auto deadlock = active->poll(waited, waited >= job_.timeouts.overdue()))
      break_group(std::move(*deadlock));
    if (waited >= limit() && !call_.is_final) time_out(absent, active->overview());
  };
  try {
    poll_until(ready, on_long_wait);
  } catch (...) {
    // The other ranks take this one to be in the call.
    if (!failure_) failure_ = {.kind = Error::Kind::backend, .cause = "a wait was interrupted."};
    throw;
  }
}

void Waiter::break_group(Error::Details details) {
  failure_ = std::move(details);
  job_.device_failure.note_thrown();
  throw_error<CommunicationError>(*failure_);
}

void Waiter::break_device(Error::Details details) {
  job_.device_failure.set(summary_of(details));
  details.kind = Error::Kind::backend;
  break_group(std::move(details));
}

void Waiter::fail(Error::Kind kind, std::string cause) {
  break_group({kind, {ranks_.world_rank()}, call_.describe(), std::move(cause)});
}

void Waiter::time_out(const Absent& absent, const std::string& overview) {
  std::vector<int> missing = absent ? absent() : std::vector<int>{};
  for (int& rank : missing) rank = ranks_.members()[rank];
  const std::string cause = fmt::format(
      "waited {:g} s for {}.\n{}Check that every rank reaches this call, or allow more time with "
      "{}.",
      seconds_in(limit()), missing.empty() ? "the other ranks" : describe_ranks(missing), overview,
      job_.timeouts.remedy);
  fail(Error::Kind::timeout, cause);
}

}  // namespace lockstep::detail
