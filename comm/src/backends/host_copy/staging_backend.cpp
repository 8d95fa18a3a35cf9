#include "comm/src/backends/host_copy/staging_backend.h"

#include <ATen/ops/amax.h>
#include <ATen/ops/amin.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mean.h>
#include <ATen/ops/prod.h>
#include <ATen/ops/sum.h>

#include "comm/src/backends/reduction.h"

namespace lockstep::detail {
namespace {

/// Copies and kernels are fastest on parts that start at a multiple of this many bytes.
constexpr std::int64_t kAlignment = 256;

/// ATen's kernels keep NaN, and add up half precision in single, as the host does.
void reduce_rows(at::Tensor result, const at::Tensor& rows, Reduce op) {
  switch (rows.scalar_type() == at::kBool ? logical_form(op) : op) {
    case Reduce::sum:
      at::sum_out(result, rows, 0);
      return;
    case Reduce::mean:
      at::mean_out(result, rows, 0);
      return;
    case Reduce::product:
      at::prod_out(result, rows, 0);
      return;
    case Reduce::min:
      at::amin_out(result, rows, 0);
      return;
    case Reduce::max:
      at::amax_out(result, rows, 0);
  }
}

}  // namespace

StagingBackend::StagingBackend(std::shared_ptr<SharedMemory> memory, const Bootstrap& ranks,
                               at::Device device)
    : DeviceBackend(ranks),
      pipeline_(std::move(memory), ranks, device),
      scratch_(at::empty({Pipeline::kSlotBytes / (ranks.size() - 1) * ranks.size()},
                         at::device(device).dtype(at::kByte))) {}

void StagingBackend::close(bool together) {
  if (!together) pipeline_.cancel();
}

StagingBackend::Tensors StagingBackend::split(const at::Tensor& whole,
                                              std::int64_t alignment) const {
  Tensors parts(ranks().size());
  if (!whole.defined()) return parts;
  const at::Tensor bytes = byte_view(whole);
  const std::int64_t each = ((bytes.numel() - 1) / (alignment * ranks().size()) + 1) * alignment;
  for (int rank = 0; rank < ranks().size(); ++rank)
    parts[rank] = bytes.slice(0, rank * each, (rank + 1) * each);
  return parts;
}

void StagingBackend::move(const Tensors& sent, const Tensors& received, std::int64_t longest) {
  pipeline_.exchange(
      sent, longest, [&](std::int64_t start, std::int64_t width, const Tensors& pieces) {
        for (int from = 0; from < ranks().size(); ++from) {
          if (!received[from].defined()) continue;
          const at::Tensor place = received[from].slice(0, start, start + width);
          if (place.const_data_ptr() != pieces[from].const_data_ptr())
            place.copy_(pieces[from].narrow(0, 0, place.numel()), /*non_blocking=*/true);
        }
      });
}

void StagingBackend::combine(const at::Tensor& result, const Tensors& parts, at::ScalarType dtype,
                             Reduce op) {
  const at::ScalarType element = c10::toRealValueType(dtype);
  pipeline_.exchange(
      parts, parts.front().numel(),
      [&](std::int64_t start, std::int64_t width, const Tensors& pieces) {
        const at::Tensor place = result.slice(0, start, start + width);
        if (place.numel() == 0) return;
        const at::Tensor rows =
            scratch_.narrow(0, 0, ranks().size() * place.numel()).view({ranks().size(), -1});
        for (int from = 0; from < ranks().size(); ++from)
          rows[from].copy_(pieces[from].narrow(0, 0, place.numel()), /*non_blocking=*/true);
        reduce_rows(place.view(element), rows.view(element), op);
      });
}

void StagingBackend::reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) {
  combine(byte_view(part), split(parts), parts.scalar_type(), op);
}

void StagingBackend::sum_parts(const Tensors& tensors) {
  for (const at::Tensor& data : tensors) {
    const Tensors parts = split(data);
    combine(parts[ranks().rank()], parts, data.scalar_type(), Reduce::sum);
  }
}

void StagingBackend::all_reduce(const at::Tensor& data, Reduce op) {
  const Tensors parts = split(data, kAlignment);
  combine(parts[ranks().rank()], parts, data.scalar_type(), op);
  move({parts[ranks().rank()]}, parts, parts.front().numel());
}

void StagingBackend::reduce(const at::Tensor& data, Reduce op, int root) {
  const Tensors parts = split(data, kAlignment);
  const at::Tensor own = at::empty_like(parts[ranks().rank()]);
  combine(own, parts, data.scalar_type(), op);
  move({own}, ranks().rank() == root ? parts : Tensors(ranks().size()), parts.front().numel());
}

void StagingBackend::broadcast(const at::Tensor& data, int root) {
  Tensors places(ranks().size());
  places[root] = byte_view(data);
  move({places[ranks().rank()]}, places, places[root].numel());
}

void StagingBackend::all_gather(const at::Tensor& parts, const at::Tensor& part) {
  const at::Tensor sent = byte_view(part);
  move({sent}, split(parts), sent.numel());
}

void StagingBackend::gather(const at::Tensor& parts, const at::Tensor& part, int /*root*/) {
  all_gather(parts, part);
}

void StagingBackend::scatter(const at::Tensor& part, const at::Tensor& parts, int root) {
  Tensors places(ranks().size());
  places[root] = byte_view(part);
  move(split(parts), places, places[root].numel());
}

void StagingBackend::all_to_all(const at::Tensor& received, const at::Tensor& sent) {
  const Tensors parts = split(sent);
  move(parts, split(received), parts.front().numel());
}

}  // namespace lockstep::detail
