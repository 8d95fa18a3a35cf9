#include "comm/src/diagnostics/waiter.h"

#include <algorithm>
#include <thread>

#include <fmt/format.h>

#include <lockstep/error.h>

#include "comm/src/ordering/worker.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;
using Clock = HangDetector::Clock;

constexpr int kSpins = 200;
constexpr auto kYieldFor = 2ms;
constexpr auto kLongWait = 100ms;
/// A check tells the other ranks of a device failure, but its cause may be that one will not come.
constexpr auto kTimeToShareFailure = 1s;
constexpr Clock::duration kLongestSleep = 5ms;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Naps grow with the wait, so that oversleeping adds a few percent to it at most.
void sleep_briefly(Clock::duration waited) {
  std::this_thread::sleep_for(std::min(waited / 32, kLongestSleep));
}

}  // namespace

std::chrono::milliseconds TimeoutPolicy::overdue() const {
  return std::max(std::min<std::chrono::milliseconds>(30s, timeout / 2), declared.load());
}

std::string Waiter::Call::describe() const {
  return operation.empty() ? "" : CollectiveCall{.operation = operation, .site = site}.describe();
}

Waiter::Waiter(const TimeoutPolicy& timeouts, HangDetector& detector, DeviceFailure& device_failure,
               GroupId group, std::span<const int> members, int rank)
    : timeouts_(timeouts),
      detector_(detector),
      device_failure_(device_failure),
      counter_(detector.add_group(group)),
      members_(members),
      rank_(rank) {}

Waiter::~Waiter() {
  detector_.remove_group(counter_);
}

void Waiter::enter(const CollectiveCall& call) {
  if (closed_) {
    throw Error(fmt::format(
        "lockstep: rank {} called {} after its World was destroyed. Keep the World alive for as "
        "long as its groups are in use.",
        members_[rank_], call.describe()));
  }
  if (broken()) {
    if (!Worker::is_current_thread()) device_failure_.note_thrown();
    throw CommunicationError(
        fmt::format("lockstep: rank {} cannot call {}, because the group failed earlier:\n{}",
                    members_[rank_], call.describe(), failure_));
  }
  std::swap(call_, previous_call_);
  call_.operation = call.operation;
  call_.site = call.site;
  call_.is_final = call.header.has(CheckHeader::finished);
  if (!Worker::is_current_thread()) detector_.last_calls().note(call);
}

void Waiter::wait(For what, const std::function<bool()>& ready, const Absent& absent) {
  for (int spins = timeouts_.may_spin ? kSpins : 0; spins > 0; --spins) {
    if (ready()) return;
    relax();
  }
  const auto start = Clock::now();
  while (!ready()) {
    const auto waited = Clock::now() - start;
    if (waited >= kLongWait) return wait_long(what, ready, absent, start);
    waited < kYieldFor ? std::this_thread::yield() : sleep_briefly(waited);
  }
}

void Waiter::wait_long(For what, const std::function<bool()>& ready, const Absent& absent,
                       Clock::time_point start) {
  HangDetector::ActiveWait active_wait(detector_,
                                       {.group = group(),
                                        .call = call_.describe(),
                                        .is_check = what != For::data,
                                        .blocks_rank = what == For::check,
                                        .is_final = call_.is_final},
                                       members_, previous_call_.describe());
  while (!ready()) {
    const auto waited = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - start);
    if (closed_) fail("the group was destroyed while the call was under way.");
    if (device_failure_.has_occurred() && waited >= kTimeToShareFailure)
      fail(device_failure_.reason());
    std::string deadlock = active_wait.poll(waited, waited >= timeouts_.overdue());
    if (!deadlock.empty()) break_group(std::move(deadlock));
    if (waited >= timeouts_.limit() && !call_.is_final) time_out(absent, active_wait.overview());
    sleep_briefly(waited);
  }
}

void Waiter::break_group(std::string message) {
  failure_ = std::move(message);
  if (!Worker::is_current_thread()) device_failure_.note_thrown();
  throw CommunicationError(failure_);
}

void Waiter::break_links(std::string message) {
  device_failure_.set(std::string(cause_of(Error(message))));
  break_group(std::move(message));
}

void Waiter::fail(const std::string& reason) {
  break_group(
      fmt::format("lockstep: rank {}, in {}: {}", members_[rank_], call_.describe(), reason));
}

void Waiter::time_out(const Absent& absent, const std::string& overview) {
  std::vector<int> missing = absent ? absent() : std::vector<int>{};
  for (int& rank : missing) rank = members_[rank];
  fail(fmt::format(
      "waited {:g} s for {}.\n{}Check that every rank reaches this call, or allow more time with "
      "lockstep::LongWait, WorldOptions::timeout or `lockstep run --timeout`.",
      std::chrono::duration<double>(timeouts_.limit()).count(),
      missing.empty() ? "the other ranks" : describe_ranks(missing), overview));
}

}  // namespace lockstep::detail
