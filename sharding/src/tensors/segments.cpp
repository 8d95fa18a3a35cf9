#include "sharding/src/tensors/segments.h"

#include <cstring>

#include <ATen/TensorIterator.h>
#include <ATen/ops/_chunk_cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/split_with_sizes_copy.h>

#include "comm/internal/tensors.h"

namespace lockstep::detail {
namespace {

at::Tensor view_of(const Segment& segment) {
  return segment.tensor->as_strided({segment.range.size()}, {1},
                                    segment.tensor->storage_offset() + segment.range.begin);
}

std::int64_t count_elements(std::span<const Segment> segments) {
  std::int64_t count = 0;
  for (const Segment& segment : segments) count += segment.range.size();
  return count;
}

/// On the CPU, an operator for each small tensor would cost far more than its copy.
void copy_on_host(const at::Tensor& vector, std::span<const Segment> segments, bool into_vector) {
  const std::int64_t width = vector.element_size();
  std::int64_t offset = 0;
  for (const Segment& segment : segments) {
    const std::int64_t count = segment.range.size();
    const std::int64_t start = std::exchange(offset, offset + count);
    if (segment.tensor == nullptr || count == 0) continue;
    if (count >= at::internal::GRAIN_SIZE) {
      const at::Tensor place = vector.narrow(0, start, count);
      into_vector ? place.copy_(view_of(segment)) : view_of(segment).copy_(place);
      continue;
    }
    char* const place = static_cast<char*>(vector.data_ptr()) + start * width;
    char* const own = static_cast<char*>(segment.tensor->data_ptr()) + segment.range.begin * width;
    std::memcpy(into_vector ? place : own, into_vector ? own : place, count * width);
  }
}

}  // namespace

void pack_into(const at::Tensor& vector, std::span<const Segment> segments) {
  const BelowAutograd guard;
  if (vector.is_cpu()) return copy_on_host(vector, segments, /*into_vector=*/true);
  std::vector<at::Tensor> sources;
  for (const Segment& segment : segments) {
    if (segment.range.size() > 0) sources.push_back(view_of(segment));
  }
  at::Tensor target = vector.narrow(0, 0, count_elements(segments)).unsqueeze(0);
  if (!sources.empty()) at::_chunk_cat_out(target, sources, /*dim=*/0, /*num_chunks=*/1);
}

at::Tensor pack(std::span<const Segment> segments) {
  const BelowAutograd guard;
  if (segments.size() == 1) return view_of(segments.front());
  at::Tensor vector = at::empty({count_elements(segments)}, segments.front().tensor->options());
  pack_into(vector, segments);
  return vector;
}

void unpack(const at::Tensor& vector, std::span<const Segment> segments) {
  const BelowAutograd guard;
  if (segments.size() == 1 && vector.is_alias_of(*segments.front().tensor)) return;
  if (vector.is_cpu()) return copy_on_host(vector, segments, /*into_vector=*/false);
  std::vector<at::Tensor> targets;
  std::vector<std::int64_t> sizes;
  for (const Segment& segment : segments) {
    if (segment.range.size() == 0) continue;
    sizes.push_back(segment.range.size());
    targets.push_back(segment.tensor != nullptr ? view_of(segment)
                                                : at::empty({sizes.back()}, vector.options()));
  }
  at::split_with_sizes_copy_out(targets, vector, sizes);
}

}  // namespace lockstep::detail
