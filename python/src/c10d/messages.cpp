#include "python/src/c10d/messages.h"

#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include "comm/internal/errors.h"

namespace lockstep::python {

using detail::Transfer;

namespace {

/// What comes before the values of a message.
struct Envelope {
  std::int64_t tag;
  std::int64_t dtype;
  std::int64_t count;
};

Envelope exchange(const Transfer& transfer, const Envelope& own) {
  const at::Tensor numbers = at::empty({sizeof(Envelope)}, at::kByte);
  auto& envelope = *static_cast<Envelope*>(numbers.data_ptr()) = own;
  transfer.announce(numbers);
  return envelope;
}

void move_values(const Transfer& transfer, const at::Tensor& tensor) {
  transfer.run(tensor.variable_data(), /*may_use_gpu_link=*/false, /*compares_counts=*/true);
}

}  // namespace

Messages::Messages(detail::GroupImpl& group, const RankOrder& order)
    : group_(group),
      order_(order),
      notices_(group.bootstrap().subgroup("notices", [](int /*rank*/) { return true; })),
      senders_(group.size()),
      receivers_(group.size()) {}

Transfer Messages::transfer(Transfer::Side side, int peer, const CallSite& site) {
  Transfer transfer(group_, side, peer, site);
  pairs_.emplace(&transfer.pair(), side);
  return transfer;
}

void Messages::send(const OperationPtr& operation, const at::Tensor& tensor, int to, int tag,
                    CallSite site) {
  to = order_.in_core(to);
  if (to == group_.rank()) {
    arrive({to, tag, tensor.detach().to(at::kCPU, /*non_blocking=*/false, /*copy=*/true)});
    return operation->complete(nullptr);
  }
  const Lock lock(mutex_);
  const Transfer out = transfer(Transfer::send, to, site);
  const std::uint64_t number = ++receivers_[to].started;
  operation->on_wait = [weak = weak_from_this(), to, number](std::chrono::milliseconds timeout) {
    if (const auto messages = weak.lock()) messages->await_send(to, number, timeout);
  };
  operation->task = out.start(tensor, [=, this] {
    operation->complete(failure_of([&] {
      out.pair().waiter().time_from([=, this] { return receivers_[to].awaited >= number; });
      notices_.send(to, "");
      exchange(out, {tag, static_cast<std::int64_t>(tensor.scalar_type()), tensor.numel()});
      move_values(out, tensor);
    }));
    return Tensors();
  });
}

void Messages::await_send(int to, std::uint64_t number, std::chrono::milliseconds timeout) {
  const Lock lock(mutex_);
  if (is_closed_) return;
  transfer(Transfer::send, to, {}).pair().waiter().allow(timeout);
  receivers_[to].awaited = std::max(receivers_[to].awaited.load(), number);
}

void Messages::recv(const OperationPtr& operation, const at::Tensor& tensor,
                    std::optional<int> from, int tag, CallSite site) {
  if (from) from = order_.in_core(*from);
  Receive receive{operation, tensor,          from,
                  tag,       std::move(site), detail::mark_stream(tensor.device())};
  Lock lock(mutex_);
  const auto early = std::ranges::find_if(early_messages_, [&](const Message& message) {
    return receive.takes_from(message.from) && message.tag == tag;
  });
  if (early != early_messages_.end()) {
    const Message message = std::move(*early);
    early_messages_.erase(early);
    lock.unlock();
    return deliver(receive, message);
  }
  if (from && from != group_.rank()) {
    transfer(Transfer::recv, *from, receive.site);
    operation->on_wait = [weak = weak_from_this(),
                          own = operation.get()](std::chrono::milliseconds timeout) {
      if (const auto messages = weak.lock()) messages->await_receive(own, timeout);
    };
  } else {
    operation->default_timeout = group_.job().diagnostics.timeouts.limit(group_.waiter().timeout());
  }
  receives_.push_back(std::move(receive));
  if (std::exchange(is_watching_, true)) return;
  watcher_.submit([this] {
    if (const std::exception_ptr error = failure_of([this] { watch(); }))
      fail([](const Receive& open) { return !open.is_awaited; }, error);
    return detail::Work::Result{};
  });
}

void Messages::await_receive(const Operation* operation, std::chrono::milliseconds timeout) {
  const Wanted is_it = [=](const Receive& open) { return open.operation.get() == operation; };
  const Lock lock(mutex_);
  const auto receive = std::ranges::find_if(receives_, is_it);
  if (is_closed_ || receive == receives_.end() || std::exchange(receive->is_awaited, true)) return;
  transfer(Transfer::recv, receive->from.value(), receive->site).pair().waiter().allow(timeout);
  start_reading(receive->from.value(), receive->site, is_it);
}

void Messages::count_notices() {
  while (const auto notice = notices_.receive()) {
    const std::vector<int>& members = group_.members();
    ++senders_[std::ranges::find(members, notice->sender) - members.begin()].unread;
  }
}

void Messages::watch() {
  const auto is_over = [this] {
    const Lock lock(mutex_);
    is_watching_ = false;
    if (is_closed_ || std::ranges::all_of(receives_, &Receive::is_awaited)) return true;
    count_notices();
    is_watching_ = true;
    for (int from = 0; from < group_.size(); ++from) {
      const Wanted is_due = [this, from](const Receive& open) {
        return senders_[from].unread > 0 && open.takes_from(from);
      };
      const auto due = std::ranges::find_if(receives_, is_due);
      if (due != receives_.end() && !senders_[from].is_being_read)
        start_reading(from, due->site, is_due);
    }
    return false;
  };
  detail::poll_until(is_over, [](detail::Duration /*waited*/) {});
}

void Messages::start_reading(int from, const CallSite& site, Wanted wanted) {
  senders_[from].is_being_read = true;
  const auto is_wanted = [this, from, wanted = std::move(wanted)] {
    const Lock lock(mutex_);
    return senders_[from].is_being_read = !is_closed_ && std::ranges::any_of(receives_, wanted);
  };
  transfer(Transfer::recv, from, site).pair().worker().submit([=, this] {
    const std::exception_ptr error = failure_of([&] {
      while (is_wanted()) read_one(from, site);
    });
    if (error) fail([from](const Receive& open) { return open.takes_from(from); }, error);
    return detail::Work::Result{};
  });
}

std::optional<Messages::Receive> Messages::take_receive(const Wanted& wanted) {
  const auto found = std::ranges::find_if(receives_, wanted);
  if (found == receives_.end()) return std::nullopt;
  Receive receive = std::move(*found);
  receives_.erase(found);
  return receive;
}

void Messages::read_one(int from, const CallSite& site) {
  Lock lock(mutex_);
  const Transfer in = transfer(Transfer::recv, from, site);
  lock.unlock();
  const Envelope envelope = exchange(in, {});
  lock.lock();
  count_notices();
  --senders_[from].unread;
  const std::optional<Receive> receive = take_receive(
      [&](const Receive& open) { return open.takes_from(from) && open.tag == envelope.tag; });
  const Transfer own = receive ? transfer(Transfer::recv, from, receive->site) : in;
  lock.unlock();
  if (receive) return deliver(*receive, from, [&] { move_values(own, receive->tensor); });
  const at::Tensor values =
      at::empty({envelope.count}, static_cast<at::ScalarType>(envelope.dtype));
  move_values(in, values);
  arrive({from, static_cast<int>(envelope.tag), values});
}

void Messages::arrive(Message message) {
  Lock lock(mutex_);
  const std::optional<Receive> receive = take_receive([&](const Receive& open) {
    return open.takes_from(message.from) && open.tag == message.tag;
  });
  if (!receive) return early_messages_.push_back(std::move(message));
  lock.unlock();
  deliver(*receive, message);
}

void Messages::deliver(const Receive& receive, int from, const std::function<void()>& copy) const {
  const at::Device device = receive.tensor.device();
  c10::OptionalStreamGuard aside;
  if (receive.ready) {
    if (detail::is_background_thread) detail::use_on_this_thread(device);
    const c10::Stream stream = detail::stream_from_pool(device);
    aside.reset_stream(stream);
    receive.ready->block(stream);
    detail::record_stream(receive.tensor, stream);
  }
  receive.operation->source = order_.in_c10d(from);
  receive.operation->complete(failure_of(copy));
}

void Messages::deliver(const Receive& receive, const Message& message) const {
  deliver(receive, message.from, [&] {
    const at::Tensor& tensor = receive.tensor;
    if (tensor.numel() != message.values.numel() || tensor.dtype() != message.values.dtype()) {
      detail::throw_locally(
          detail::CollectiveCall{"recv", receive.site}.describe(),
          fmt::format("expected {} from rank {}, got {}. Correct either.",
                      detail::describe_tensor(tensor), group_.members()[message.from],
                      detail::describe_tensor(message.values)));
    }
    const detail::BelowAutograd guard;
    tensor.copy_(message.values.reshape(tensor.sizes()));
  });
}

void Messages::fail(const Wanted& wanted, const std::exception_ptr& error) {
  Lock lock(mutex_);
  while (const std::optional<Receive> receive = take_receive(wanted)) {
    lock.unlock();
    receive->operation->complete(error);
    lock.lock();
  }
}

void Messages::close(bool finishes_sends) {
  Lock lock(mutex_);
  is_closed_ = true;
  for (Receiver& receiver : receivers_) receiver.awaited = receiver.started;
  const auto pairs = pairs_;
  lock.unlock();
  watcher_.drain();
  for (const auto& [pair, side] : pairs) {
    if (side == Transfer::send && finishes_sends) pair->worker().drain();
  }
  for (const auto& [pair, side] : pairs) pair->close();
  fail([](const Receive& /*open*/) { return true; }, failure_of([] {
         detail::throw_locally("recv",
                               "its process group was destroyed first. Wait for it before that.");
       }));
}

}  // namespace lockstep::python
