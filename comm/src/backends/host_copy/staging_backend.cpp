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

using Tensors = Pipeline::Tensors;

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

class StagingBackend final : public DeviceBackend {
 public:
  StagingBackend(std::shared_ptr<SharedMemory> memory, const Bootstrap& ranks, at::Device device)
      : DeviceBackend(ranks),
        pipeline_(std::move(memory), ranks, device),
        scratch_(at::empty({Pipeline::kSlotBytes / (ranks.size() - 1) * ranks.size()},
                           at::device(device).dtype(at::kByte))) {}

  [[nodiscard]] std::string_view name() const override { return "staging"; }

  void broadcast(const at::Tensor& data, int root) override {
    Tensors places(ranks().size());
    places[root] = byte_view(data);
    move({places[ranks().rank()]}, places, places[root].numel());
  }

  void all_reduce(const at::Tensor& data, Reduce op) override {
    const Tensors parts = split(data, kAlignment);
    combine(parts[ranks().rank()], parts, data.scalar_type(), op);
    move({parts[ranks().rank()]}, parts, parts.front().numel());
  }

  void reduce(const at::Tensor& data, Reduce op, int root) override {
    const Tensors parts = split(data, kAlignment);
    const at::Tensor own = at::empty_like(parts[ranks().rank()]);
    combine(own, parts, data.scalar_type(), op);
    move({own}, ranks().rank() == root ? parts : Tensors(ranks().size()), parts.front().numel());
  }

  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override {
    combine(byte_view(part), split(parts), parts.scalar_type(), op);
  }

  void all_gather(const at::Tensor& parts, const at::Tensor& part) override {
    const at::Tensor sent = byte_view(part);
    move({sent}, split(parts), sent.numel());
  }

  void gather(const at::Tensor& parts, const at::Tensor& part, int /*root*/) override {
    all_gather(parts, part);
  }

  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) override {
    Tensors places(ranks().size());
    places[root] = byte_view(part);
    move(split(parts), places, places[root].numel());
  }

  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    const Tensors parts = split(sent);
    move(parts, split(received), parts.front().numel());
  }

  void sum(const at::Tensor& data) override { all_reduce(data, Reduce::sum); }
  void sum_parts(const Tensors& tensors) override {
    for (const at::Tensor& data : tensors) {
      const Tensors parts = split(data);
      combine(parts[ranks().rank()], parts, data.scalar_type(), Reduce::sum);
    }
  }

  [[nodiscard]] bool has_failed() const override { return pipeline_.is_cancelled(); }
  [[nodiscard]] bool ends_alone() const override { return true; }
  void warn_peers() override { pipeline_.warn_peers(); }
  void close(bool together) override {
    if (!together) pipeline_.cancel();
  }

  void release() override { pipeline_.release(); }

 private:
  /// The bytes of each rank's part. Later parts may be shorter, or empty.
  [[nodiscard]] Tensors split(const at::Tensor& whole, std::int64_t alignment = 1) const {
    Tensors parts(ranks().size());
    if (!whole.defined()) return parts;
    const at::Tensor bytes = byte_view(whole);
    const std::int64_t each = ((bytes.numel() - 1) / (alignment * ranks().size()) + 1) * alignment;
    for (int rank = 0; rank < ranks().size(); ++rank)
      parts[rank] = bytes.slice(0, rank * each, (rank + 1) * each);
    return parts;
  }

  /// Copies what each rank sends this one to its place in `received`, if it has one.
  void move(const Tensors& sent, const Tensors& received, std::int64_t longest) {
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

  /// Reduces this rank's part of every rank's `parts` into `result`, which may be that part.
  void combine(const at::Tensor& result, const Tensors& parts, at::ScalarType dtype, Reduce op) {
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

  Pipeline pipeline_;
  /// Room on the device for a piece from each rank.
  at::Tensor scratch_;
};

}  // namespace

std::shared_ptr<DeviceBackend> make_staging_backend(std::shared_ptr<SharedMemory> memory,
                                                    const Bootstrap& ranks, at::Device device) {
  return std::make_shared<StagingBackend>(std::move(memory), ranks, device);
}

}  // namespace lockstep::detail
