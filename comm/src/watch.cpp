#include "comm/src/watch.h"

#include <algorithm>
#include <thread>

#include <fmt/format.h>

#include <lockstep/error.h>

#include "comm/src/text.h"

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kSpins = 200;
constexpr auto kYieldFor = 2ms;
constexpr Clock::duration kLongestNap = 5ms;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Watch::enter(const Signature& call) {
  if (closed_) {
    throw Error(fmt::format(
        "lockstep: rank {} called {} after its World was destroyed. Keep the World alive for as "
        "long as its groups are in use.",
        members_[rank_], call.describe()));
  }
  if (broken()) {
    throw CommunicationError(
        fmt::format("lockstep: rank {} cannot call {}, because the group failed earlier:\n{}",
                    members_[rank_], call.describe(), failure_));
  }
  operation_ = call.operation;
  site_ = call.site;
}

std::string Watch::describe_call() const {
  return Signature{.operation = operation_, .site = site_}.describe();
}

void Watch::wait(const std::function<bool()>& ready, const Absent& absent) {
  for (int spins = patience_.may_spin ? kSpins : 0; spins > 0; --spins) {
    if (ready()) return;
    relax();
  }
  const auto start = Clock::now();
  while (!ready()) {
    const auto waited = Clock::now() - start;
    if (closed_) fail("the group was destroyed while the call was under way.");
    if (std::chrono::floor<std::chrono::milliseconds>(waited) >= patience_.timeout) {
      time_out(absent);
    }
    if (waited < kYieldFor) {
      std::this_thread::yield();
    } else {
      // Naps grow with the wait, so that oversleeping adds a few percent to it at most.
      std::this_thread::sleep_for(std::min(waited / 32, kLongestNap));
    }
  }
}

void Watch::break_group(std::string message) {
  failure_ = std::move(message);
  throw CommunicationError(failure_);
}

void Watch::fail(const std::string& reason) {
  break_group(
      fmt::format("lockstep: rank {}, in {}: {}", members_[rank_], describe_call(), reason));
}

void Watch::time_out(const Absent& absent) {
  std::vector<int> missing = absent ? absent() : std::vector<int>{};
  for (int& rank : missing) rank = members_[rank];
  fail(fmt::format(
      "waited {:g} s for {}. Check that every rank reaches this call, or raise the timeout "
      "(WorldOptions::timeout, LOCKSTEP_TIMEOUT).",
      std::chrono::duration<double>(patience_.timeout).count(),
      missing.empty() ? "the other ranks" : describe_ranks(missing)));
}

}  // namespace lockstep::detail
