#include "comm/src/backends/c10d/c10d_backend.h"

#include <vector>

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <lockstep/error.h>

#include "comm/src/backends/c10d/wire_format.h"
#include "comm/src/collectives/route.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

/// The back end then works on the current stream, and not on one of its own.
template <class Options>
Options on_this_stream() {
  Options options;
  options.asyncOp = false;
  return options;
}

template <class Options>
Options reducing(Reduce op) {
  auto options = on_this_stream<Options>();
  options.reduceOp = op == Reduce::min       ? c10d::ReduceOp::MIN
                     : op == Reduce::max     ? c10d::ReduceOp::MAX
                     : op == Reduce::product ? c10d::ReduceOp::PRODUCT
                                             : c10d::ReduceOp::SUM;
  return options;
}

template <class Options>
Options rooted(int root, Options options = on_this_stream<Options>()) {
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

std::string describe_link_failure(std::string_view cause) {
  return fmt::format("NCCL failed: {}\nRun `lockstep doctor` to test the GPUs' link.", cause);
}

C10dBackend::C10dBackend(c10::intrusive_ptr<c10d::Backend> backend, GroupImpl& group)
    : job_(group.job()),
      group_(group.waiter().group()),
      members_(group.members()),
      rank_(group.rank()),
      size_(group.size()),
      backend_(std::move(backend)) {}

C10dBackend::~C10dBackend() = default;

bool C10dBackend::can_reduce(at::ScalarType dtype, Reduce op) {
  return WireFormat::exists(dtype, op);
}

void C10dBackend::guarded(const std::function<void()>& use) {
  const auto refuse = [this](std::string_view reason) {
    throw CommunicationError(
        fmt::format("lockstep: rank {}, in {}: {}", members_[rank_], call_.describe(), reason));
  };
  // The job may be gone by now.
  if (is_closed_) refuse("NCCL has been closed, after an earlier error or with the World.");
  DeviceFailure& failure = job_.device_failure;
  try {
    if (!failure.has_occurred()) return use();
  } catch (const std::exception& error) {
    failure.set(describe_link_failure(cause_of(error)));
  }
  failure.note_thrown();
  refuse(failure.reason());
}

void C10dBackend::check_health() {
  if (is_closed_ || backend_->getError() == c10d::ErrorType::SUCCESS) return;
  job_.device_failure.set(describe_link_failure("it has lost another rank, or the way to it."));
}

void C10dBackend::close(bool together) {
  if (is_closed_.exchange(true)) return;
  // An abort may outlast `release_backend`.
  const auto backend = backend_;
  try {
    together ? backend->shutdown() : backend->abort();
  } catch (const std::exception& error) {
    notify(fmt::format("rank {} could not close NCCL: {}", members_[rank_], cause_of(error)));
  }
}

void C10dBackend::release_backend() {
  backend_.reset();
}

void C10dBackend::run(const std::function<void()>& enqueue) {
  guarded([&] { job_.links.launch(*this, call_, enqueue)->block(current_stream(job_.device)); });
}

Work C10dBackend::start(const Tensors& tensors, const std::function<void()>& enqueue,
                        std::function<void()> finish) {
  std::shared_ptr<c10::Event> end;
  guarded([&] {
    end = job_.links.launch(*this, call_, enqueue);
    for (const at::Tensor& tensor : tensors) job_.links.hold(tensor);
  });
  return {
      .is_ready = [end] { return end->query(); },
      .wait =
          [self = shared_from_this(), end, finish = std::move(finish)]() mutable {
            self->guarded([&] { end->block(current_stream(end->device())); });
            if (finish) std::exchange(finish, nullptr)();
          },
  };
}

Work C10dBackend::start_all_reduce_as_is(const at::Tensor& wire, Reduce op,
                                         std::function<void()> finish) {
  Tensors tensors{wire};
  return start(
      tensors, [&] { backend_->allreduce(tensors, reducing<c10d::AllreduceOptions>(op)); },
      std::move(finish));
}

Work C10dBackend::start_all_reduce(const at::Tensor& data, Reduce op,
                                   std::function<void()> finish) {
  const WireFormat format(data.scalar_type(), op, size_);
  const at::Tensor wire = format.encode(data, 1);
  return start_all_reduce_as_is(wire, format.op(),
                                [format, data, wire, finish = std::move(finish)] {
                                  const BelowAutograd guard;
                                  format.decode(wire, data);
                                  if (finish) finish();
                                });
}

Work C10dBackend::start_sum(const at::Tensor& data) {
  return start_all_reduce_as_is(data.is_complex() ? at::view_as_real(data) : data, Reduce::sum,
                                nullptr);
}

Work C10dBackend::start_sum_of_parts(const Tensors& tensors) {
  Tensors parts;
  Tensors own;
  for (const at::Tensor& data : tensors) {
    parts.push_back((data.is_complex() ? at::view_as_real(data) : data).view(-1));
    own.push_back(parts.back().view({size_, -1})[rank_]);
  }
  const auto options = reducing<c10d::ReduceScatterOptions>(Reduce::sum);
  const auto each = [&] {
    for (std::size_t i = 0; i < parts.size(); ++i)
      backend_->_reduce_scatter_base(own[i], parts[i], options);
  };
  return start(tensors, [&] { job_.platform->launch_together(each); }, nullptr);
}

void C10dBackend::all_reduce(const at::Tensor& data, Reduce op) {
  const WireFormat format(data.scalar_type(), op, size_);
  Tensors wire{format.encode(data, 1)};
  run([&] { backend_->allreduce(wire, reducing<c10d::AllreduceOptions>(format.op())); });
  format.decode(wire.front(), data);
}

void C10dBackend::reduce(const at::Tensor& data, Reduce op, int root) {
  const WireFormat format(data.scalar_type(), op, size_);
  Tensors wire{format.encode(data, 1)};
  run([&] { backend_->reduce(wire, rooted(root, reducing<c10d::ReduceOptions>(format.op()))); });
  if (rank_ == root) format.decode(wire.front(), data);
}

void C10dBackend::reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) {
  const WireFormat format(parts.scalar_type(), op, size_);
  at::Tensor sent = format.encode(parts, size_).view(-1);
  at::Tensor received = sent.new_empty({sent.numel() / size_});
  run([&] {
    backend_->_reduce_scatter_base(received, sent,
                                   reducing<c10d::ReduceScatterOptions>(format.op()));
  });
  format.decode(received, part);
}

void C10dBackend::broadcast(const at::Tensor& data, int root) {
  Tensors wire{as_bytes(data)};
  run([&] { backend_->broadcast(wire, rooted<c10d::BroadcastOptions>(root)); });
}

void C10dBackend::all_gather(const at::Tensor& parts, const at::Tensor& part) {
  at::Tensor received = as_bytes(parts);
  at::Tensor sent = as_bytes(part);
  run([&] { backend_->_allgather_base(received, sent, on_this_stream<c10d::AllgatherOptions>()); });
}

void C10dBackend::gather(const at::Tensor& parts, const at::Tensor& part, int root) {
  std::vector<Tensors> received = as_part_list(parts, size_);
  Tensors sent{as_bytes(part)};
  run([&] { backend_->gather(received, sent, rooted<c10d::GatherOptions>(root)); });
}

void C10dBackend::scatter(const at::Tensor& part, const at::Tensor& parts, int root) {
  Tensors received{as_bytes(part)};
  std::vector<Tensors> sent = as_part_list(parts, size_);
  run([&] { backend_->scatter(received, sent, rooted<c10d::ScatterOptions>(root)); });
}

void C10dBackend::all_to_all(const at::Tensor& received, const at::Tensor& sent) {
  at::Tensor output = as_bytes(received);
  at::Tensor input = as_bytes(sent);
  std::vector<std::int64_t> equal_parts;
  run([&] {
    backend_->alltoall_base(output, input, equal_parts, equal_parts,
                            on_this_stream<c10d::AllToAllOptions>());
  });
}

}  // namespace lockstep::detail
