#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include <c10/util/SmallVector.h>

#include "comm/internal/hash.h"

namespace lockstep::detail {

/// A shuffle of 0 to size - 1 that is chosen by a key and takes no memory: a Feistel network over
/// the next power of four, applied again until the value is in range.
///
/// A resumed run relies on getting the same order, so this must never change.
class Permutation {
 public:
  Permutation(std::uint64_t size, std::uint64_t key)
      : size_(size),
        key_(key),
        half_bits_(std::max(kLeastHalfBits, static_cast<int>(std::bit_width(size - 1) + 1) / 2)) {}

  /// Gives the values at the positions from `start` on. It goes through them in passes, so that the
  /// processor overlaps their rounds.
  void fill(std::uint64_t start, std::span<std::int64_t> values) const {
    c10::SmallVector<std::int64_t*, 64> pending;
    for (std::int64_t& value : values)
      pending.push_back(&(value = static_cast<std::int64_t>(start++)));
    while (!pending.empty()) {
      std::size_t left = 0;
      for (std::int64_t* const value : pending) {
        *value = static_cast<std::int64_t>(encipher(*value));
        pending[left] = value;
        left += static_cast<std::uint64_t>(*value) >= size_ ? 1 : 0;
      }
      pending.resize(left);
    }
  }

 private:
  static constexpr std::uint64_t kRounds = 8;
  /// A narrower network favours some orders of a tiny data set.
  static constexpr int kLeastHalfBits = 4;

  [[nodiscard]] std::uint64_t encipher(std::uint64_t value) const {
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    std::uint64_t left = value >> half_bits_;
    std::uint64_t right = value & mask;
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      left ^= scramble(key_ + kGoldenStep * (right * kRounds + round)) & mask;
      std::swap(left, right);
    }
    return left << half_bits_ | right;
  }

  std::uint64_t size_;
  std::uint64_t key_;
  int half_bits_;
};

}  // namespace lockstep::detail
