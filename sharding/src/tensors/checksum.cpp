#include "sharding/src/tensors/checksum.h"

#include <array>
#include <cstring>

#include <ATen/ops/from_blob.h>
#include <ATen/ops/sum.h>

#include "comm/internal/consensus.h"
#include "comm/internal/tensors.h"
#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/tensors/segments.h"

namespace lockstep::detail {
namespace {

// The bytes are read as rows of 32-bit words. Each row has a weighted sum, which a GPU can compute
// with two operators, and the host hashes the sums in order.
constexpr std::int64_t kRowWords = 1024;
constexpr std::int64_t kRowBytes = kRowWords * sizeof(std::int32_t);

/// Of 21 bits, so that no sum overflows.
constexpr auto kWordWeights = [] {
  std::array<std::int64_t, kRowWords> weights{};
  for (std::size_t i = 0; i < weights.size(); ++i)
    weights[i] = static_cast<std::int64_t>(scramble(i + 1) >> 43 | 1);
  return weights;
}();

std::uint64_t checksum_on_host(std::span<const Bytes> pieces) {
  std::uint64_t hash = 0;
  std::array<std::int32_t, kRowWords> row;
  char* const row_bytes = reinterpret_cast<char*>(row.data());
  std::int64_t filled = 0;
  const auto end_row = [&] {
    std::int64_t sum = 0;
    for (std::int64_t i = 0; i * 4 < filled; ++i) sum += row[i] * kWordWeights[i];
    hash = hash_combine(hash, sum);
    filled = 0;
  };
  for (const auto& [tensor, range] : pieces) {
    for (std::int64_t next = range.begin; next < range.end;) {
      const std::int64_t count = std::min(range.end - next, kRowBytes - filled);
      std::memcpy(row_bytes + filled, static_cast<const char*>(tensor.const_data_ptr()) + next,
                  count);
      next += count;
      filled += count;
      if (filled == kRowBytes) end_row();
    }
  }
  std::memset(row_bytes + filled, 0, -filled & 3);
  if (filled > 0) end_row();
  return hash;
}

at::Tensor row_sums_on(at::Device device, std::span<const Bytes> pieces) {
  // The products take twice as much memory as a chunk.
  constexpr std::int64_t kChunkBytes = 8 << 20;
  const BelowAutograd guard;
  std::vector<at::Tensor> vectors;
  std::int64_t total = 0;
  for (const auto& [tensor, range] : pieces) {
    if (range.size() == 0) continue;
    const at::Tensor bytes = tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
    vectors.push_back(send_to(device, bytes.slice(0, range.begin, range.end)));
    total += range.size();
  }
  const auto count_rows = [](std::int64_t bytes) { return (bytes + kRowBytes - 1) / kRowBytes; };
  const at::Tensor weights = send_to(
      device,
      at::from_blob(const_cast<std::int64_t*>(kWordWeights.data()), {kRowWords}, at::kLong));
  at::Tensor sums = at::empty({count_rows(total)}, weights.options());

  for (std::int64_t start = 0; start < total; start += kChunkBytes) {
    const std::int64_t size = std::min(kChunkBytes, total - start);
    std::vector<Segment> segments;
    Range place{0, 0};
    for (const at::Tensor& vector : vectors) {
      place = {place.end, place.end + vector.numel()};
      const Range own = Range{start, start + size}.within(place);
      if (own.size() > 0) segments.push_back({&vector, own});
    }
    const at::Tensor chunk =
        at::empty({count_rows(size) * kRowBytes}, weights.options().dtype(at::kByte));
    if (size < chunk.numel()) chunk.slice(0, size).zero_();
    pack_into(chunk, segments);
    at::Tensor part = sums.narrow(0, start / kRowBytes, count_rows(size));
    at::sum_out(part, chunk.view(at::kInt).view({-1, kRowWords}).mul(weights), {1});
  }
  return sums;
}

}  // namespace

Checksum::Checksum(std::span<const Bytes> pieces) {
  const auto on_gpu = std::ranges::find_if_not(pieces, &at::Tensor::is_cpu, &Bytes::tensor);
  if (on_gpu == pieces.end()) {
    value_ = checksum_on_host(pieces);
  } else {
    row_sums_.emplace(row_sums_on(on_gpu->tensor.device(), pieces));
  }
}

std::uint64_t Checksum::value() const {
  if (!row_sums_) return value_;
  const at::Tensor& sums = row_sums_->values();
  std::uint64_t hash = 0;
  for (const std::int64_t sum : std::span(sums.const_data_ptr<std::int64_t>(), sums.numel()))
    hash = hash_combine(hash, sum);
  return hash;
}

Checksum Checksum::of(const at::Tensor& tensor) {
  if (is_offloaded(tensor)) {
    // The weight never changes, and may take seconds to read.
    std::optional<std::uint64_t>& known = FrozenStorage::of(tensor)->checksum;
    if (!known) known = of(in_store(tensor)).value();
    return Checksum(*known);
  }
  const at::Tensor values = tensor.layout() == at::kStrided && is_plain(tensor)
                                ? tensor
                                : tensor.to_dense().resolve_conj().resolve_neg().contiguous();
  return Checksum(std::array{Bytes{values, {0, static_cast<std::int64_t>(values.nbytes())}}});
}

std::vector<std::uint64_t> checksums_of(std::span<const NamedTensor> tensors) {
  const BelowAutograd guard;
  std::vector<Checksum> started;
  for (const NamedTensor& each : tensors) started.push_back(Checksum::of(each.tensor));
  // One wait for all copies, where each checksum would wait for its own.
  const auto on_gpu = std::ranges::find_if_not(tensors, &at::Tensor::is_cpu, &NamedTensor::tensor);
  if (on_gpu != tensors.end()) mark_stream(on_gpu->tensor.device())->synchronize();
  std::vector<std::uint64_t> checksums(started.size());
  std::ranges::transform(started, checksums.begin(), &Checksum::value);
  return checksums;
}

std::vector<std::size_t> differing_from_first(CheckedGroup& group, const CollectiveCall& call,
                                              std::span<const std::uint64_t> checksums) {
  constexpr std::size_t kWidth = sizeof(std::uint64_t);
  const std::string own(reinterpret_cast<const char*>(checksums.data()), checksums.size_bytes());
  std::string first = broadcast_text(group, call, own);
  first.resize(own.size());
  std::vector<std::size_t> differing;
  for (std::size_t i = 0; i < checksums.size(); ++i) {
    if (own.compare(i * kWidth, kWidth, first, i * kWidth, kWidth) != 0) differing.push_back(i);
  }
  return differing;
}

}  // namespace lockstep::detail
