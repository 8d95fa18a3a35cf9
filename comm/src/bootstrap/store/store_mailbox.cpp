#include "comm/src/bootstrap/store/store_mailbox.h"

#include <cstring>
#include <deque>
#include <future>
#include <mutex>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/src/util/polling.h"

namespace lockstep::detail {

namespace {

/// What a mailbox shares with its thread, which may outlive it.
struct StoreQueues {
  /// A rank's messages are numbered by a counter in the store. Each starts with its sender.
  void serve(const Store& store, std::string prefix, int rank) {
    prefix += fmt::format("/{}", store.add(fmt::format("{}/worlds/{}", prefix, rank), 1));
    for (std::int64_t next = 1; !is_closed;) {
      const std::string key = fmt::format("{}/{}/{}", prefix, rank, next);
      bool has_arrived = false;
      poll_until([&] { return is_closed || next_outgoing() || (has_arrived = store.has(key)); },
                 [](Duration) {});
      if (has_arrived) {
        const Store::Bytes bytes = store.get(key);
        store.erase(key);
        ++next;
        int sender = 0;
        std::memcpy(&sender, bytes.data(), sizeof(sender));
        const std::scoped_lock lock(mutex);
        incoming.push_back({sender, {bytes.begin() + sizeof(sender), bytes.end()}});
      } else if (const auto* const message = next_outgoing()) {
        const std::string counter = fmt::format("{}/{}", prefix, message->first);
        Store::Bytes bytes(sizeof(rank));
        std::memcpy(bytes.data(), &rank, sizeof(rank));
        bytes.insert(bytes.end(), message->second.begin(), message->second.end());
        store.set(fmt::format("{}/{}", counter, store.add(counter, 1)), bytes);
        const std::scoped_lock lock(mutex);
        outgoing.pop_front();
      }
    }
  }

  const std::pair<int, std::string>* next_outgoing() {
    const std::scoped_lock lock(mutex);
    return outgoing.empty() ? nullptr : &outgoing.front();
  }

  std::mutex mutex;
  /// By their recipients, with the one that is being sent.
  std::deque<std::pair<int, std::string>> outgoing;
  std::deque<Mailbox::Message> incoming;
  std::string failure;
  std::atomic<bool> is_closed = false;
  std::promise<void> ended;
};

class StoreMailbox final : public Mailbox {
 public:
  StoreMailbox(std::function<Store()> connect, std::string prefix, int rank) {
    std::thread([queues = queues_, connect = std::move(connect),
                 prefix = "lockstep/" + std::move(prefix), rank]() mutable {
      is_background_thread = true;
      try {
        queues->serve(std::exchange(connect, nullptr)(), prefix, rank);
      } catch (const std::exception& error) {
        const std::scoped_lock lock(queues->mutex);
        queues->failure = summary_of(error);
      }
      queues->ended.set_value();
    }).detach();
  }
  ~StoreMailbox() override { close(); }

  void send(int rank, std::string bytes) override {
    const std::scoped_lock lock(queues_->mutex);
    queues_->outgoing.emplace_back(rank, std::move(bytes));
  }

  std::optional<Message> receive() override {
    const std::scoped_lock lock(queues_->mutex);
    if (!queues_->failure.empty()) {
      throw_error<CommunicationError>(
          {Error::Kind::backend,
           {process_rank},
           "World",
           fmt::format(
               "the store through which the ranks meet has failed: {}\nCheck that rank 0 is "
               "running, and that no other job uses its MASTER_PORT.",
               queues_->failure)});
    }
    if (queues_->incoming.empty()) return std::nullopt;
    Message message = std::move(queues_->incoming.front());
    queues_->incoming.pop_front();
    return message;
  }

  [[nodiscard]] bool is_sending(int rank) const override {
    const std::scoped_lock lock(queues_->mutex);
    return std::ranges::count(queues_->outgoing, rank, &std::pair<int, std::string>::first) > 0;
  }

  void close() override {
    if (queues_->is_closed.exchange(true)) return;
    // A user's store is then let go of before the program goes on, unless it is frozen.
    queues_->ended.get_future().wait_for(std::chrono::milliseconds(200));
  }

 private:
  std::shared_ptr<StoreQueues> queues_ = std::make_shared<StoreQueues>();
};

}  // namespace

std::unique_ptr<Mailbox> make_store_mailbox(std::function<Store()> connect, std::string prefix,
                                            int rank) {
  return std::make_unique<StoreMailbox>(std::move(connect), std::move(prefix), rank);
}

}  // namespace lockstep::detail
