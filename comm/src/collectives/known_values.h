#pragma once

#include <ATen/ops/arange.h>

// What a new link is tested with.

namespace lockstep::detail {

/// Each rank passes its number plus one. Some links deliver zeros, so no value here is zero.
inline at::Tensor known_values(std::int64_t factor, std::int64_t count) {
  return at::arange(count, at::kLong).add_(count).mul_(factor);
}

inline bool is_sum_of_known_values(const at::Tensor& data, std::int64_t ranks) {
  return data.cpu().equal(known_values(ranks * (ranks + 1) / 2, data.numel()));
}

}  // namespace lockstep::detail
