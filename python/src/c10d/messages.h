#pragma once

#include <list>

#include "python/src/c10d/operation.h"
#include "python/src/c10d/rank_order.h"

namespace lockstep::python {

/// Note [Tagged messages]
///
/// c10d pairs a send with a receive by source and tag, while the core pairs them by their order. So
/// a receiver reads each sender's messages in order, and keeps an *early* message until a receive
/// wants it.
///
/// A call in the core has a deadline, but an operation that has only been posted must have none. An
/// operation is *awaited* once the program waits for it. Only an awaited receive enters the core
/// before its sender has. For other receives, the sender announces each message by a *notice*. A
/// send enters the core at once, and its deadline runs from when that send, or a later send to the
/// same rank, is awaited.
class Messages : public std::enable_shared_from_this<Messages> {
 public:
  /// The arguments must outlive `close`.
  Messages(detail::GroupImpl& group, const RankOrder& order);

  /// Both calls complete `operation` later, and do not wait. Without `from`, any rank may send.
  void send(const OperationPtr& operation, const at::Tensor& tensor, int to, int tag,
            CallSite site);
  void recv(const OperationPtr& operation, const at::Tensor& tensor, std::optional<int> from,
            int tag, CallSite site);

  /// Fails the open receives, and the sends too unless it `finishes_sends`.
  void close(bool finishes_sends);

 private:
  // The private members number ranks as the core does.
  struct Receive {
    OperationPtr operation;
    at::Tensor tensor;
    std::optional<int> from;
    int tag;
    CallSite site;
    /// Marks the end of the GPU's work on `tensor` before the call.
    std::shared_ptr<c10::Event> ready;
    bool is_awaited = false;

    [[nodiscard]] bool takes_from(int rank) const { return from.value_or(rank) == rank; }
  };
  struct Message {
    int from;
    int tag;
    at::Tensor values;
  };
  struct Sender {
    /// The sender's notices, less its messages that have been read.
    int unread = 0;
    bool is_being_read = false;
  };
  /// Counts the sends to one rank.
  struct Receiver {
    std::uint64_t started = 0;
    std::atomic<std::uint64_t> awaited = 0;
  };
  using Lock = std::unique_lock<std::mutex>;
  using Wanted = std::function<bool(const Receive&)>;

  /// The next four need the lock.
  detail::Transfer transfer(detail::Transfer::Side side, int peer, const CallSite& site);
  void count_notices();
  std::optional<Receive> take_receive(const Wanted& wanted);
  /// Has the messages of `from` read, for as long as some receive is `wanted`.
  void start_reading(int from, const CallSite& site, Wanted wanted);

  void await_send(int to, std::uint64_t number, std::chrono::milliseconds timeout);
  void await_receive(const Operation* operation, std::chrono::milliseconds timeout);
  void watch();
  void read_one(int from, const CallSite& site);
  void arrive(Message message);
  void deliver(const Receive& receive, int from, const std::function<void()>& copy) const;
  void deliver(const Receive& receive, const Message& message) const;
  void fail(const Wanted& wanted, const std::exception_ptr& error);

  detail::GroupImpl& group_;
  const RankOrder& order_;
  detail::Bootstrap notices_;
  std::mutex mutex_;
  std::list<Receive> receives_;
  std::list<Message> early_messages_;
  std::vector<Sender> senders_;
  std::vector<Receiver> receivers_;
  std::map<detail::GroupImpl*, detail::Transfer::Side> pairs_;
  bool is_watching_ = false;
  bool is_closed_ = false;
  detail::Worker watcher_;
};

}  // namespace lockstep::python
