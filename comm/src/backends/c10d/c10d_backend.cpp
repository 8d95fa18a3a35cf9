#include "comm/src/backends/c10d/c10d_backend.h"

#include <limits>

#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_real.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/internal/errors.h"
#include "comm/internal/tensors.h"
#include "comm/internal/text.h"
#include "comm/src/backends/reduction.h"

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
                     : op == Reduce::mean    ? c10d::ReduceOp::AVG
                     : op == Reduce::product ? c10d::ReduceOp::PRODUCT
                                             : c10d::ReduceOp::SUM;
  return options;
}

template <class Options>
Options rooted(int root, Options options = on_this_stream<Options>()) {
  options.rootRank = root;
  return options;
}

/// c10d's form for the root's parts: one list of them, and no list on the other ranks.
std::vector<Tensors> as_part_list(const at::Tensor& parts, int size) {
  if (!parts.defined()) return {};
  return {byte_view(parts).view({size, -1}).unbind()};
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

/// Fits a reduction to what NCCL offers, so that it means what it means on the host. NCCL has no
/// bool, int16 or complex, adds half precision in half precision, and may drop NaN from a minimum.
struct WireFormat {
  at::ScalarType dtype;
  Reduce op;
  int ranks;
  /// Half precision travels as it is, as on PyTorch's back end.
  bool keeps_half;

  [[nodiscard]] bool is_native_half() const {
    // The sum of two values is rounded once in either type.
    return (dtype == at::kHalf || dtype == at::kBFloat16) &&
           (keeps_half || (ranks == 2 && op != Reduce::mean));
  }

  [[nodiscard]] bool marks_nan() const {
    return at::isFloatingType(dtype) && (op == Reduce::min || op == Reduce::max);
  }

  /// The reduction that NCCL is to run.
  [[nodiscard]] Reduce wire_op() const {
    // NCCL's own mean divides first, so that it does not overflow.
    if (is_native_half()) return op;
    return dtype == at::kBool ? logical_form(op) : undivided(op);
  }

  /// A matrix with a row for each of the `parts` of `data`; a view, where that will do.
  [[nodiscard]] at::Tensor encode(const at::Tensor& data, std::int64_t parts) const {
    const at::Tensor rows = as_real(data).view({parts, -1});
    if (dtype == at::kBool) return rows.to(at::kByte);
    if (dtype == at::kShort) return rows.to(at::kInt);
    if (!marks_nan())
      return is_native_half() ? rows : rows.to(accumulation_type(rows.scalar_type()));
    // A mark for each NaN, with the sign that wins this reduction.
    return at::cat({rows, rows.isnan().to(dtype).mul_(op == Reduce::min ? -1 : 1)}, 1);
  }

  /// Writes one reduced row to `result`, which it may be a view of.
  void decode(const at::Tensor& row, const at::Tensor& result) const {
    const at::Tensor target = as_real(result).view(-1);
    at::Tensor values = row.view(-1);
    if (marks_nan()) {
      const auto halves = values.chunk(2);
      values = halves[0].masked_fill_(halves[1].ne(0), std::numeric_limits<double>::quiet_NaN());
    }
    if (op == Reduce::mean && !is_native_half()) values.div_(ranks);
    if (!values.is_alias_of(target)) target.copy_(values);
  }
};

}  // namespace

bool C10dBackend::offers(at::ScalarType dtype, Reduce op) {
  // LibTorch has few device kernels for the wide unsigned types.
  if (dtype == at::kUInt16 || dtype == at::kUInt32 || dtype == at::kUInt64) return false;
  return !at::isComplexType(dtype) || op != Reduce::product;
}

C10dBackend::C10dBackend(c10::intrusive_ptr<c10d::Backend> backend, Bootstrap ranks)
    : DeviceBackend(std::move(ranks)), backend_(std::move(backend)) {}

C10dBackend::~C10dBackend() = default;

void C10dBackend::serve(Bootstrap ranks, bool keeps_half) {
  ranks_ = std::move(ranks);
  keeps_half_ = keeps_half;
}

bool C10dBackend::has_failed() const {
  return !is_closed_ && backend_->getError() != c10d::ErrorType::SUCCESS;
}

void C10dBackend::close(bool together) {
  if (is_closed_.exchange(true)) return;
  // An abort may outlast `release`.
  const auto backend = backend_;
  try {
    together ? backend->shutdown() : backend->abort();
  } catch (const std::exception& error) {
    notify(fmt::format("rank {} could not close NCCL: {}", process_rank, summary_of(error)));
  }
}

void C10dBackend::release() {
  backend_.reset();
}

void C10dBackend::complete(const c10::intrusive_ptr<c10d::Work>& work) {
  // The stream keeps the order by itself, but nccl2 would hold the tensors until the work has
  // ended.
  if (work) work->wait();
}

void C10dBackend::sum(const at::Tensor& data) {
  Tensors wire{as_real(data)};
  complete(backend_->allreduce(wire, reducing<c10d::AllreduceOptions>(Reduce::sum)));
}

void C10dBackend::sum_parts(const Tensors& tensors) {
  current_platform()->launch_together([&] {
    for (const at::Tensor& data : tensors) {
      at::Tensor parts = as_real(data).view(-1);
      at::Tensor own = parts.view({ranks().size(), -1})[ranks().rank()];
      backend_->_reduce_scatter_base(own, parts, reducing<c10d::ReduceScatterOptions>(Reduce::sum));
    }
  });
}

void C10dBackend::all_reduce(const at::Tensor& data, Reduce op) {
  const WireFormat format{data.scalar_type(), op, ranks().size(), keeps_half_};
  Tensors wire{format.encode(data, 1)};
  complete(backend_->allreduce(wire, reducing<c10d::AllreduceOptions>(format.wire_op())));
  format.decode(wire.front(), data);
}

void C10dBackend::reduce(const at::Tensor& data, Reduce op, int root) {
  const WireFormat format{data.scalar_type(), op, ranks().size(), keeps_half_};
  Tensors wire{format.encode(data, 1)};
  complete(backend_->reduce(wire, rooted(root, reducing<c10d::ReduceOptions>(format.wire_op()))));
  if (ranks().rank() == root) format.decode(wire.front(), data);
}

void C10dBackend::reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) {
  const WireFormat format{parts.scalar_type(), op, ranks().size(), keeps_half_};
  at::Tensor sent = format.encode(parts, ranks().size()).view(-1);
  at::Tensor received = sent.is_alias_of(parts) ? as_real(part).view(-1)
                                                : sent.new_empty({sent.numel() / ranks().size()});
  complete(backend_->_reduce_scatter_base(received, sent,
                                          reducing<c10d::ReduceScatterOptions>(format.wire_op())));
  format.decode(received, part);
}

void C10dBackend::broadcast(const at::Tensor& data, int root) {
  Tensors wire{byte_view(data)};
  complete(backend_->broadcast(wire, rooted<c10d::BroadcastOptions>(root)));
}

void C10dBackend::all_gather(const at::Tensor& parts, const at::Tensor& part) {
  at::Tensor received = byte_view(parts);
  at::Tensor sent = byte_view(part);
  complete(backend_->_allgather_base(received, sent, on_this_stream<c10d::AllgatherOptions>()));
}

void C10dBackend::gather(const at::Tensor& parts, const at::Tensor& part, int root) {
  std::vector<Tensors> received = as_part_list(parts, ranks().size());
  Tensors sent{byte_view(part)};
  complete(backend_->gather(received, sent, rooted<c10d::GatherOptions>(root)));
}

void C10dBackend::scatter(const at::Tensor& part, const at::Tensor& parts, int root) {
  Tensors received{byte_view(part)};
  std::vector<Tensors> sent = as_part_list(parts, ranks().size());
  complete(backend_->scatter(received, sent, rooted<c10d::ScatterOptions>(root)));
}

void C10dBackend::all_to_all(const at::Tensor& received, const at::Tensor& sent) {
  at::Tensor output = byte_view(received);
  at::Tensor input = byte_view(sent);
  std::vector<std::int64_t> equal_parts;
  complete(backend_->alltoall_base(output, input, equal_parts, equal_parts,
                                   on_this_stream<c10d::AllToAllOptions>()));
}

}  // namespace lockstep::detail
