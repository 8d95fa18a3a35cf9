#pragma once

#include <span>

#include <ATen/core/Tensor.h>

#include "sharding/src/tensors/partition.h"

// Copies between many small tensors and one vector. On a GPU each is a single kernel, whatever the
// number of tensors. Autograd sees none of it.

namespace lockstep::detail {

/// Some elements of a dense tensor, in memory order. All the segments of a call have one dtype and
/// device.
struct Segment {
  /// Null for elements of the vector that `unpack` skips.
  const at::Tensor* tensor;
  Range range;
};

/// Writes the segments one after the other, from the start of `vector`.
void pack_into(const at::Tensor& vector, std::span<const Segment> segments);

/// The same in a new vector; for a single segment, a view of it.
at::Tensor pack(std::span<const Segment> segments);

/// The reverse of both.
void unpack(const at::Tensor& vector, std::span<const Segment> segments);

}  // namespace lockstep::detail
