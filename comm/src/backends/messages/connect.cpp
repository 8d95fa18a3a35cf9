#include "comm/src/backends/chunked_backend.h"
#include "comm/src/backends/host_backends.h"

namespace lockstep::detail {
namespace {

/// One message from each rank to each other.
class Round {
 public:
  explicit Round(Bootstrap ranks) : ranks_(std::move(ranks)) {}

  template <class MessageFor>
  void post(const MessageFor& message_for) {
    received_.assign(ranks_.size(), std::nullopt);
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (rank == ranks_.rank()) {
        received_[rank] = message_for(rank);
      } else {
        ranks_.send(rank, message_for(rank));
      }
    }
  }

  bool has_ended() {
    bool is_sending = false;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (auto message = received_[rank] ? std::nullopt : ranks_.receive(rank))
        received_[rank] = std::move(message->bytes);
      is_sending = is_sending || ranks_.is_sending(rank);
    }
    return !is_sending && absent().empty();
  }

  [[nodiscard]] std::vector<int> absent() const {
    std::vector<int> missing;
    for (int rank = 0; rank < std::ssize(received_); ++rank) {
      if (!received_[rank]) missing.push_back(rank);
    }
    return missing;
  }

  [[nodiscard]] Sources messages() const {
    Sources all;
    for (const auto& message : received_)
      all.push_back(reinterpret_cast<const std::byte*>(message->data()));
    return all;
  }

 private:
  Bootstrap ranks_;
  std::vector<std::optional<std::string>> received_;
};

class MessageControlChannel final : public ControlChannel {
 public:
  explicit MessageControlChannel(const Bootstrap& ranks) : round_(ranks) {}

  void post(const CheckHeader& header, std::span<const std::byte> /*payload*/) override {
    round_.post([&](int /*rank*/) {
      return std::string(reinterpret_cast<const char*>(&header), sizeof(header));
    });
  }

  std::optional<CheckHeader> poll() override {
    if (!round_.has_ended()) return std::nullopt;
    CheckHeader merged;
    for (const std::byte* message : round_.messages())
      merged.merge(*reinterpret_cast<const CheckHeader*>(message));
    return merged;
  }

  [[nodiscard]] std::vector<int> absent() const override { return round_.absent(); }

 private:
  Round round_;
};

class MessageBackend final : public ChunkedBackend {
 public:
  MessageBackend(const Bootstrap& ranks, Waiter& waiter)
      : ChunkedBackend(ranks.rank(), ranks.size()), round_(ranks), waiter_(waiter) {}

  [[nodiscard]] std::string_view name() const override { return "messages"; }

 private:
  /// Ranks with nothing to send take part too, which keeps a sender from running ahead.
  void stream(const Parts& sent, std::size_t longest, Receive receive) override {
    constexpr std::size_t kChunkBytes = 64 << 10;
    for (std::size_t offset = 0; offset < longest; offset += kChunkBytes) {
      const std::size_t count = std::min(kChunkBytes, longest - offset);
      round_.post([&](int rank) {
        const Memory chunk = chunk_of(part_for(rank, sent), offset, count);
        return std::string(reinterpret_cast<const char*>(chunk.data()), chunk.size());
      });
      waiter_.wait(
          Waiter::For::data, [this] { return round_.has_ended(); },
          [this] { return round_.absent(); });
      receive(offset, count, round_.messages());
    }
  }

  Round round_;
  Waiter& waiter_;
};

}  // namespace

HostBackends connect_by_messages(const Bootstrap& ranks, Waiter& waiter) {
  const Bootstrap own = ranks.subgroup("messages", [](int /*rank*/) { return true; });
  return {std::make_shared<MessageControlChannel>(own),
          std::make_unique<MessageBackend>(own, waiter)};
}

}  // namespace lockstep::detail
