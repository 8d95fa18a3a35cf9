#include <cstring>

#include "comm/src/backends/host_backends.h"
#include "comm/src/backends/reduction.h"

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

class MessageBackend final : public Backend {
 public:
  MessageBackend(const Bootstrap& ranks, Waiter& waiter)
      : round_(ranks), rank_(ranks.rank()), size_(ranks.size()), waiter_(waiter) {}

  [[nodiscard]] std::string_view name() const override { return "messages"; }

  void broadcast(const at::Tensor& data, int root) override {
    move(data.nbytes(), whole(rank_ == root ? data : at::Tensor()), copy_from(root, data));
  }
  void all_reduce(const at::Tensor& data, Reduce op) override {
    move(data.nbytes(), whole(data), reduce_into(data, op));
  }
  void reduce(const at::Tensor& data, Reduce op, int root) override {
    move(data.nbytes(), whole(data, root), rank_ == root ? reduce_into(data, op) : nullptr);
  }
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override {
    move(part.nbytes(), split(parts), reduce_into(part, op));
  }
  void all_gather(const at::Tensor& parts, const at::Tensor& part) override {
    move(part.nbytes(), whole(part), stack_into(parts));
  }
  void gather(const at::Tensor& parts, const at::Tensor& part, int root) override {
    move(part.nbytes(), whole(part, root), rank_ == root ? stack_into(parts) : nullptr);
  }
  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) override {
    move(part.nbytes(), split(parts), copy_from(root, part));
  }
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    move(sent.nbytes() / size_, split(sent), stack_into(received));
  }

 private:
  /// Takes one chunk of what each rank has sent to this one.
  using Receive = std::function<void(std::size_t offset, std::size_t count, const Sources& from)>;

  /// What goes to each rank; null for nothing.
  [[nodiscard]] Sources whole(const at::Tensor& data, std::optional<int> only = {}) const {
    Sources to(size_, only ? nullptr : bytes_of(data));
    if (only) to[*only] = bytes_of(data);
    return to;
  }
  [[nodiscard]] Sources split(const at::Tensor& parts) const {
    Sources to(size_);
    for (int rank = 0; parts.defined() && rank < size_; ++rank)
      to[rank] = bytes_of(parts) + parts.nbytes() / size_ * rank;
    return to;
  }

  static Receive copy_from(int root, const at::Tensor& data) {
    return [&data, root](std::size_t offset, std::size_t count, const Sources& from) {
      std::memcpy(bytes_of(data) + offset, from[root], count);
    };
  }
  static Receive reduce_into(const at::Tensor& data, Reduce op) {
    return [&data, op](std::size_t offset, std::size_t count, const Sources& from) {
      reduce_buffers({bytes_of(data) + offset}, from, count, data.scalar_type(), op);
    };
  }
  static Receive stack_into(const at::Tensor& parts) {
    return [&parts](std::size_t offset, std::size_t count, const Sources& from) {
      for (std::size_t rank = 0; rank < from.size(); ++rank)
        std::memcpy(bytes_of(parts) + parts.nbytes() / from.size() * rank + offset, from[rank],
                    count);
    };
  }

  /// Ranks with nothing to send take part too, which keeps a sender from running ahead.
  void move(std::size_t bytes, const Sources& to, const Receive& receive) {
    constexpr std::size_t kChunkBytes = 64 << 10;
    for (std::size_t offset = 0; offset < bytes; offset += kChunkBytes) {
      const std::size_t count = std::min(kChunkBytes, bytes - offset);
      round_.post([&](int rank) {
        return to[rank] != nullptr
                   ? std::string(reinterpret_cast<const char*>(to[rank]) + offset, count)
                   : "";
      });
      waiter_.wait(
          Waiter::For::data, [this] { return round_.has_ended(); },
          [this] { return round_.absent(); });
      if (receive) receive(offset, count, round_.messages());
    }
  }

  Round round_;
  int rank_;
  int size_;
  Waiter& waiter_;
};

}  // namespace

HostBackends connect_by_messages(const Bootstrap& ranks, Waiter& waiter) {
  const Bootstrap own = ranks.subgroup("messages", [](int /*rank*/) { return true; });
  return {std::make_shared<MessageControlChannel>(own),
          std::make_unique<MessageBackend>(own, waiter)};
}

}  // namespace lockstep::detail
