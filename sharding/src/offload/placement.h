#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Matrix libraries choose their kernels by the alignment of an address, up to this many bytes. So
/// a weight that starts on such a boundary gives the bits of one that was allocated on its own.
constexpr std::int64_t aligned_for_kernels(std::int64_t bytes) {
  return (bytes + 255) / 256 * 256;
}

struct WeightSize {
  std::string name;
  std::int64_t bytes;
};

/// How a GPU's budget is divided. See Note [Offloaded weights].
struct Placement {
  /// For each weight, where it starts in the budget's memory; -1 if it is streamed.
  std::vector<std::int64_t> offsets;
  /// The window is the rest of the budget, and is empty if no weight is streamed.
  std::int64_t window_begin = 0;
  std::int64_t window_end = 0;
};

/// The `budget` must hold the largest of the `weights`, which are in the model's order.
Placement place_weights(std::span<const WeightSize> weights, std::int64_t budget);

}  // namespace lockstep::detail
