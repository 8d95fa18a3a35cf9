#include "comm/src/device/device_link.h"

#include <vector>

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <lockstep/error.h>

#include "comm/src/device/wire_format.h"
#include "comm/src/route.h"
#include "comm/src/text.h"

namespace lockstep::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr std::string_view kRemedy =
    "Results since then are not to be trusted. Run `lockstep doctor` to test the GPUs' link.";

template <class Options>
Options reducing(Reduce op) {
  Options options;
  options.reduceOp = op == Reduce::min       ? c10d::ReduceOp::MIN
                     : op == Reduce::max     ? c10d::ReduceOp::MAX
                     : op == Reduce::product ? c10d::ReduceOp::PRODUCT
                                             : c10d::ReduceOp::SUM;
  return options;
}

template <class Options>
Options rooted(int root, Options options = {}) {
  options.rootRank = root;
  return options;
}

/// Data that is only moved goes as bytes, whether or not NCCL knows its type.
at::Tensor as_bytes(const at::Tensor& tensor) {
  // A contiguous tensor of one element may have any stride, which a view as bytes refuses.
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

/// c10d's form for the root's parts: one list of them, and no list on the other ranks.
std::vector<Tensors> as_part_list(const at::Tensor& parts, int size) {
  if (!parts.defined()) return {};
  return {as_bytes(parts).view({size, -1}).unbind()};
}

}  // namespace

DeviceLink::DeviceLink(c10::intrusive_ptr<c10d::Backend> backend, int world_rank, LinkSet& links)
    : backend_(std::move(backend)),
      rank_(backend_->getRank()),
      size_(backend_->getSize()),
      world_rank_(world_rank),
      links_(links) {}

DeviceLink::~DeviceLink() = default;

bool DeviceLink::can_reduce(at::ScalarType dtype, Reduce op) {
  return WireFormat::exists(dtype, op);
}

void DeviceLink::guarded(const std::function<void()>& use) {
  if (failure().empty()) {
    try {
      return use();
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex_);
      failure_ = fmt::format("NCCL failed: {}\n{}", cause_of(error), kRemedy);
    }
  }
  throw CommunicationError(fmt::format("lockstep: rank {}: {}", world_rank_, failure()));
}

std::string DeviceLink::failure() const {
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) return failure_;
  const c10d::ErrorType error = backend_->getError();
  if (error == c10d::ErrorType::SUCCESS) return {};
  return fmt::format("an earlier NCCL call {}. {}",
                     error == c10d::ErrorType::TIMEOUT ? "timed out" : "failed", kRemedy);
}

void DeviceLink::close(bool together) {
  if (!backend_) return;
  try {
    if (together && failure().empty()) {
      backend_->shutdown();
    } else {
      backend_->abort();
    }
  } catch (const std::exception& error) {
    notify(fmt::format("rank {} could not close NCCL: {}", world_rank_, cause_of(error)));
  }
  const std::scoped_lock lock(mutex_);
  failure_ = "the World is gone. Keep it alive for as long as its groups are in use.";
  backend_.reset();
}

void DeviceLink::abandon(std::string reason) {
  if (!failure().empty()) return;
  close(/*together=*/false);
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(reason);
}

void DeviceLink::run(const std::function<Work()>& enqueue) {
  guarded([&] {
    links_.take_turn(*this);
    enqueue()->wait();
  });
}

Completion DeviceLink::start(const at::Tensor& wire, Reduce op, std::function<void()> finish) {
  Tensors tensors{wire};
  return start([&] { return backend_->allreduce(tensors, reducing<c10d::AllreduceOptions>(op)); },
               std::move(finish));
}

Completion DeviceLink::start(const std::function<Work()>& enqueue, std::function<void()> finish) {
  Work work;
  guarded([&] {
    links_.take_turn(*this);
    work = enqueue();
  });
  links_.note_unfinished(*this, [work] { work->wait(); });
  return {
      .is_ready = [work] { return work->isCompleted(); },
      .wait =
          [self = shared_from_this(), work, finish = std::move(finish)]() mutable {
            self->guarded([&] { work->wait(); });
            if (finish) std::exchange(finish, nullptr)();
          },
  };
}

Completion DeviceLink::start_all_reduce(const at::Tensor& data, Reduce op,
                                        std::function<void()> finish) {
  const WireFormat format(data.scalar_type(), op, size_);
  const at::Tensor wire = format.encode(data, 1);
  return start(wire, format.op(), [format, data, wire, finish = std::move(finish)] {
    const BelowAutograd guard;
    format.decode(wire, data);
    if (finish) finish();
  });
}

Completion DeviceLink::start_sum(const at::Tensor& data) {
  return start(data.is_complex() ? at::view_as_real(data) : data, Reduce::sum, nullptr);
}

Completion DeviceLink::start_sum_of_parts(const at::Tensor& data) {
  at::Tensor parts = (data.is_complex() ? at::view_as_real(data) : data).view(-1);
  at::Tensor own = parts.view({size_, -1})[rank_];
  const auto options = reducing<c10d::ReduceScatterOptions>(Reduce::sum);
  return start([&] { return backend_->_reduce_scatter_base(own, parts, options); }, nullptr);
}

void DeviceLink::all_reduce(const at::Tensor& data, Reduce op) {
  const WireFormat format(data.scalar_type(), op, size_);
  Tensors wire{format.encode(data, 1)};
  run([&] { return backend_->allreduce(wire, reducing<c10d::AllreduceOptions>(format.op())); });
  format.decode(wire.front(), data);
}

void DeviceLink::reduce(const at::Tensor& data, Reduce op, int root) {
  const WireFormat format(data.scalar_type(), op, size_);
  Tensors wire{format.encode(data, 1)};
  run([&] {
    return backend_->reduce(wire, rooted(root, reducing<c10d::ReduceOptions>(format.op())));
  });
  if (rank_ == root) format.decode(wire.front(), data);
}

void DeviceLink::reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) {
  const WireFormat format(parts.scalar_type(), op, size_);
  at::Tensor sent = format.encode(parts, size_).view(-1);
  at::Tensor received = sent.new_empty({sent.numel() / size_});
  run([&] {
    return backend_->_reduce_scatter_base(received, sent,
                                          reducing<c10d::ReduceScatterOptions>(format.op()));
  });
  format.decode(received, part);
}

void DeviceLink::broadcast(const at::Tensor& data, int root) {
  Tensors wire{as_bytes(data)};
  run([&] { return backend_->broadcast(wire, rooted<c10d::BroadcastOptions>(root)); });
}

void DeviceLink::all_gather(const at::Tensor& parts, const at::Tensor& part) {
  at::Tensor received = as_bytes(parts);
  at::Tensor sent = as_bytes(part);
  run([&] { return backend_->_allgather_base(received, sent); });
}

void DeviceLink::gather(const at::Tensor& parts, const at::Tensor& part, int root) {
  std::vector<Tensors> received = as_part_list(parts, size_);
  Tensors sent{as_bytes(part)};
  run([&] { return backend_->gather(received, sent, rooted<c10d::GatherOptions>(root)); });
}

void DeviceLink::scatter(const at::Tensor& part, const at::Tensor& parts, int root) {
  Tensors received{as_bytes(part)};
  std::vector<Tensors> sent = as_part_list(parts, size_);
  run([&] { return backend_->scatter(received, sent, rooted<c10d::ScatterOptions>(root)); });
}

void DeviceLink::all_to_all(const at::Tensor& received, const at::Tensor& sent) {
  at::Tensor output = as_bytes(received);
  at::Tensor input = as_bytes(sent);
  std::vector<std::int64_t> equal_parts;
  run([&] { return backend_->alltoall_base(output, input, equal_parts, equal_parts); });
}

}  // namespace lockstep::detail
