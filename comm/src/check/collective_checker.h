#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "comm/internal/collective_call.h"
#include "comm/src/backends/host_backends.h"
#include "comm/src/diagnostics/waiter.h"

namespace lockstep::detail {

/// The check before every collective: all ranks of a group go ahead, or all throw one message.
///
/// A rank may also listen, where it does not know what the others will call. A round with listeners
/// only announces the call, and the callers repeat it until the listeners have joined them.
class CollectiveChecker {
 public:
  /// The arguments must outlive it.
  CollectiveChecker(const HostBackends& host, Waiter& waiter, std::span<const int> members)
      : host_(host), waiter_(waiter), members_(members) {}

  /// Returns the merged header once every rank has made the same call.
  CheckHeader check(const CollectiveCall& call, std::span<const std::byte> payload);

  /// Enters the next round as a listener, unless this rank has already.
  void listen();

  /// The round that this rank listens to, once it has ended. Without `CheckHeader::calling`, every
  /// rank was listening.
  std::optional<CheckHeader> poll();

  /// Throws if a round failed, as the other ranks do. `own` says what this rank was doing.
  void throw_if_failed(const CheckHeader& outcome, const CollectiveCall& own);

  /// Counts the rounds that failed. Since every rank saw them, an error that comes with a rise in
  /// this count needs no passing on.
  [[nodiscard]] int failures() const { return failures_; }

 private:
  void post(const CheckHeader& header, std::span<const std::byte> payload);
  CheckHeader finish_round(const CollectiveCall& own);

  const HostBackends& host_;
  Waiter& waiter_;
  std::span<const int> members_;
  bool listening_ = false;
  int failures_ = 0;
};

}  // namespace lockstep::detail
