#pragma once

#include <atomic>
#include <memory>

#include "comm/internal/check_header.h"

// Note [Deferred work]
//
// The GPU link pairs launches by their order alone, so all ranks must launch in one order. A
// checked call takes its place in that order by itself. *Deferred work* is a fixed sequence of
// launches, its *items*, which have no check, and which each rank starts at a moment of its own.
// Before a checked call launches, every rank *catches up*: it starts as many items as the rank that
// is furthest ahead.
//
// An *expected call* is a checked call that a rank knows it has yet to make. While such calls
// remain, the owner of the work may hold its items back, and start them right after an expected
// call, as far as they are ready on every rank.

namespace lockstep::detail {

/// The base class stands for a rank that has no such work.
class DeferredWork {
 public:
  virtual ~DeferredWork() = default;

  /// How many items this rank has started without the other ranks' consent.
  [[nodiscard]] virtual int count_started() const { return 0; }
  /// Starts the first `count` items, ready or not.
  virtual void catch_up(int /*count*/) {}

  /// Says in the header of an expected call how many items this rank could start after the call.
  virtual void before_expected_call(CheckHeader& header) const {
    header.deferred_ready = 0;
    header.set(CheckHeader::expects_calls);
  }
  /// Runs once that call has been launched.
  virtual void after_expected_call(const CheckHeader& /*outcome*/) {}
};

/// Counts a rank's expected calls.
class ExpectedCalls {
 public:
  /// One call is expected for as long as the result lives.
  [[nodiscard]] std::shared_ptr<void> expect_one() const { return token_; }
  /// While this is on, any number of calls may come.
  void expect_any_number(bool on = true) { is_open_ended_ = on; }
  [[nodiscard]] bool any() const { return token_.use_count() > 1 || is_open_ended_; }

 private:
  std::shared_ptr<void> token_ = std::make_shared<char>();
  std::atomic<bool> is_open_ended_ = false;
};

}  // namespace lockstep::detail
