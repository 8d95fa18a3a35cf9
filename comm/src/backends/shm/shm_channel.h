#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "comm/src/backends/control_channel.h"
#include "comm/src/bootstrap/shared_memory.h"
#include "comm/src/diagnostics/waiter.h"

namespace lockstep::detail {

/// The shared memory through which the ranks of one machine exchange check headers and data.
///
/// Everything happens in rounds: each rank fills its outbox, publishes it, and reads the others'
/// once all have published. A rank has two slots and uses them in turn. That is enough to need no
/// second barrier: a slot is refilled two rounds later, and a rank that has published the round in
/// between has finished reading this one.
class ShmChannel final : public ControlChannel {
 public:
  /// Small enough for a round to stay in the L2 cache, and large enough to hide its latency.
  static constexpr std::size_t kOutboxBytes = 128 << 10;

  /// Collective. Null on every rank if the ranks cannot share memory.
  static std::shared_ptr<ShmChannel> create(const Bootstrap& machine, Waiter& waiter);

  ShmChannel(std::shared_ptr<SharedMemory> memory, int rank, int size, Waiter& waiter)
      : memory_(std::move(memory)), rank_(rank), size_(size), waiter_(waiter) {}

  /// Where this rank writes for the next round.
  [[nodiscard]] std::byte* outbox() const { return slot(rank_, round_ + 1).outbox; }
  /// Publishes the outbox, and waits until every rank has.
  void exchange();
  /// What a rank published in the round that just ended. A reader may answer in place; the
  /// rank then finds the answer after the next round.
  [[nodiscard]] std::byte* inbox(int rank) const { return slot(rank, round_).outbox; }

  void post(const CheckHeader& header, std::span<const std::byte> payload) override;
  std::optional<CheckHeader> poll() override;
  [[nodiscard]] std::size_t payload_capacity() const override { return kPayloadBytes; }
  [[nodiscard]] const std::byte* payload(int rank) const override {
    return slot(rank, round_).payload;
  }
  [[nodiscard]] std::vector<int> absent() const override;

 private:
  static constexpr std::size_t kPayloadBytes = 8 << 10;

  /// The round number, the header and 8 bytes of payload share a cache line, so that a checked
  /// reduction of a scalar costs one transfer between cores.
  struct Slot {
    std::atomic<std::uint64_t> round;
    CheckHeader header;
    alignas(8) std::byte payload[kPayloadBytes];
    alignas(128) std::byte outbox[kOutboxBytes];
  };

  [[nodiscard]] Slot& slot(int rank, std::uint64_t round) const {
    return reinterpret_cast<Slot*>(memory_->share(rank))[round % 2];
  }
  [[nodiscard]] bool has_published(int rank) const {
    return slot(rank, round_).round.load(std::memory_order_acquire) == round_;
  }
  void publish();
  [[nodiscard]] bool all_published();

  std::shared_ptr<SharedMemory> memory_;
  int rank_;
  int size_;
  Waiter& waiter_;
  std::uint64_t round_ = 0;
  /// The ranks before this one are known to have published.
  int awaited_ = 0;
};

}  // namespace lockstep::detail
