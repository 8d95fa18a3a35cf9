#pragma once

#include <array>
#include <atomic>

#include "comm/src/bootstrap/shared_memory.h"

namespace lockstep::detail {

/// Carries messages among the ranks of one machine, as a stream of bytes for each pair. It takes
/// over from the store, whose server may be frozen or gone by the time that a hang is looked into.
class ShmMailbox final : public Mailbox {
 public:
  /// Collective. Null on every rank if they cannot share memory.
  static std::unique_ptr<ShmMailbox> create(const Bootstrap& world) {
    auto memory = SharedMemory::create(world, world.size() * sizeof(Ring), /*essential=*/true);
    return memory ? std::make_unique<ShmMailbox>(std::move(memory), world.rank(), world.size())
                  : nullptr;
  }

  ShmMailbox(std::shared_ptr<SharedMemory> memory, int rank, int size)
      : memory_(std::move(memory)), rank_(rank), peers_(size) {}

  void send(int rank, std::string bytes) override {
    const std::size_t length = bytes.size();
    peers_[rank]
        .unsent.append(reinterpret_cast<const char*>(&length), sizeof(length))
        .append(bytes);
    flush(rank);
  }

  std::optional<Message> receive() override {
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      flush(rank);
      std::string& received = peers_[rank].received;
      Ring& from = ring(rank, rank_);
      const std::size_t end = from.written;
      for (std::size_t next = from.read; next < end; next += run_length(next, end))
        received.append(&from.bytes[next % kRingBytes], run_length(next, end));
      from.read = end;
      std::size_t length = 0;
      if (received.copy(reinterpret_cast<char*>(&length), sizeof(length)) < sizeof(length) ||
          received.size() < sizeof(length) + length) {
        continue;
      }
      Message message{rank, received.substr(sizeof(length), length)};
      received.erase(0, sizeof(length) + length);
      return message;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool is_sending(int rank) const override { return !peers_[rank].unsent.empty(); }

 private:
  static constexpr std::size_t kRingBytes = 4096;

  struct Ring {
    std::atomic<std::size_t> written;
    std::atomic<std::size_t> read;
    std::array<char, kRingBytes> bytes;
  };

  /// Each message is its length, and then its bytes.
  struct Peer {
    std::string unsent;
    std::size_t sent = 0;
    std::string received;
  };

  /// Of the bytes from `next` to `end`, those before the ring wraps around.
  static std::size_t run_length(std::size_t next, std::size_t end) {
    return std::min(end - next, kRingBytes - next % kRingBytes);
  }

  [[nodiscard]] Ring& ring(int from, int to) const {
    return reinterpret_cast<Ring*>(memory_->share(to))[from];
  }

  void flush(int rank) {
    Peer& peer = peers_[rank];
    if (peer.unsent.empty()) return;
    Ring& to = ring(rank_, rank);
    std::size_t next = to.written;
    const std::size_t end = std::min(to.read + kRingBytes, next + peer.unsent.size() - peer.sent);
    for (; next < end; next += run_length(next, end))
      peer.sent += peer.unsent.copy(&to.bytes[next % kRingBytes], run_length(next, end), peer.sent);
    to.written = next;
    if (peer.sent == peer.unsent.size()) peer.unsent.erase(0, std::exchange(peer.sent, 0));
  }

  std::shared_ptr<SharedMemory> memory_;
  int rank_;
  std::vector<Peer> peers_;
};

}  // namespace lockstep::detail
