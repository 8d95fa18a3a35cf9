#pragma once

#include <cstdint>

namespace lockstep::detail {

/// SplitMix64's output function: a bijection in which every input bit moves every output bit.
/// Sample orders are built on it, so it must never change.
constexpr std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// 2^64 divided by the golden ratio: odd, and with multiples that spread evenly.
inline constexpr std::uint64_t kGoldenStep = 0x9e3779b97f4a7c15;

constexpr std::uint64_t hash_combine(std::uint64_t hash, std::uint64_t value) {
  return scramble(hash + kGoldenStep) ^ scramble(value);
}

}  // namespace lockstep::detail
