#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace lockstep::detail {

/// What a rank says about the call that it is entering. Ballots merge like a reduction, so a check
/// costs the same few bytes at any world size; words are exchanged only after it has failed.
struct CheckHeader {
  enum Flag : std::uint32_t {
    calling = 1U << 0,      ///< The rank is in a call, which `digest` and `join_tag` describe.
    listening = 1U << 1,    ///< The rank waits to learn what the others call.
    mismatch = 1U << 2,     ///< Two digests differed.
    has_error = 1U << 3,    ///< The rank has a bad argument, or has failed.
    broken = 1U << 4,       ///< The rank's device link has failed.
    off_link = 1U << 5,     ///< The rank's data cannot use the device link.
    detached = 1U << 6,     ///< The rank's data does not travel with this ballot.
    finished = 1U << 7,     ///< The rank's program has ended.
    overlapping = 1U << 8,  ///< The rank has sent gradient buckets that others may not have.
    joined = 1U << 9,       ///< The rank is a follower that has joined the call.
  };

  std::uint64_t digest = 0;
  /// Tells followers which handler joins this call.
  std::uint64_t join_tag = 0;
  /// Numbers that ride along for the caller: one is summed, the other minimised.
  std::int64_t total = 0;
  std::int32_t least = std::numeric_limits<std::int32_t>::max();
  std::uint32_t flags = 0;

  [[nodiscard]] bool has(std::uint32_t any_of) const { return (flags & any_of) != 0; }

  void merge(const CheckHeader& other) {
    if (!has(calling)) {
      digest = other.digest;
      join_tag = other.join_tag;
    } else if (other.has(calling) && digest != other.digest) {
      flags |= mismatch;
    }
    total += other.total;
    least = std::min(least, other.least);
    flags |= other.flags;
  }
};

}  // namespace lockstep::detail
