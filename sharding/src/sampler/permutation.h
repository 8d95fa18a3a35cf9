#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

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

  /// Gives the values at the positions from `start` on.
  void fill(std::int64_t start, std::span<std::int64_t> values) const {
    std::iota(values.begin(), values.end(), start);
    std::vector<std::int64_t*> pending(values.size());
    std::iota(pending.begin(), pending.end(), values.data());
    while (!pending.empty()) {
      // All values take each round together, so that the processor overlaps their multiplications.
      for (std::uint64_t round = 0; round < kRounds; ++round) {
        for (std::int64_t* const value : pending) *value = after_round(round, *value);
      }
      std::erase_if(pending, [&](const std::int64_t* value) {
        return static_cast<std::uint64_t>(*value) < size_;
      });
    }
  }

 private:
  static constexpr std::uint64_t kRounds = 8;
  /// A narrower network favours some orders of a tiny data set.
  static constexpr int kLeastHalfBits = 4;

  [[nodiscard]] std::int64_t after_round(std::uint64_t round, std::uint64_t value) const {
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    const std::uint64_t right = value & mask;
    const std::uint64_t noise = scramble(key_ + kGoldenStep * (right * kRounds + round)) & mask;
    return static_cast<std::int64_t>(right << half_bits_ | (value >> half_bits_ ^ noise));
  }

  std::uint64_t size_;
  std::uint64_t key_;
  int half_bits_;
};

}  // namespace lockstep::detail
