#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <span>

#include "comm/internal/hash.h"

namespace lockstep::detail {

/// Tells a rank without data which of its handlers joins a call. Handler 0 is none.
struct JoinTag {
  std::uint32_t handler = 0;
  std::uint32_t argument = 0;
};

/// What a rank says about the call that it is entering. Headers merge like a reduction, so a check
/// costs the same few bytes at any world size. Full diagnostics are exchanged only if it fails.
struct CheckHeader {
  static constexpr std::int32_t kNone = std::numeric_limits<std::int32_t>::max();

  /// Each is set in the merged header if it is in any.
  enum Flag : std::uint32_t {
    calling = 1U << 0,     ///< The rank is in a call, which `digest` and `join_tag` describe.
    listening = 1U << 1,   ///< The rank waits to learn what the others call.
    joined = 1U << 2,      ///< The rank has no data, and has joined the call by its tag.
    finished = 1U << 3,    ///< The rank's program has ended.
    mismatch = 1U << 4,    ///< Two digests differed.
    has_error = 1U << 5,   ///< The rank has a bad argument, or has failed.
    broken = 1U << 6,      ///< The rank's device back ends have failed.
    via_host = 1U << 7,    ///< The rank's data cannot use a device back end.
    no_payload = 1U << 8,  ///< The rank's data does not travel with this header.
    fingerprints_differ = 1U << 9,
    expects_calls = 1U << 10,  ///< The rank's deferred work has to wait for more calls.
    any = 1U << 11,            ///< A condition of the caller's holds.
  };

  std::uint64_t digest = 0;
  JoinTag join_tag{};
  /// Summed.
  std::int64_t count = 0;
  /// Of the ranks that enter their own, the lowest.
  std::int32_t first_rank = kNone;
  /// Compared among the ranks that have one, which is not 0.
  std::uint32_t fingerprint = 0;
  /// The fewest items that are ready on any rank, and the most that any rank has started. See
  /// Note [Deferred work].
  std::int32_t deferred_ready = kNone;
  std::int32_t deferred_started = 0;
  std::uint32_t flags = 0;
  /// For `set_shape`: the union of the ranks' marks, and the most marks of any one rank.
  std::uint32_t shape_marks : 27 = 0;
  std::uint32_t most_shape_marks : 5 = 0;

  [[nodiscard]] bool has(std::uint32_t any_of) const { return (flags & any_of) != 0; }
  void set(Flag flag, bool on = true) { flags |= on ? flag : 0U; }
  void set_fingerprint(std::uint64_t hash) { fingerprint = hash >> 32 | 1; }

  /// For a call whose shapes may differ by merged dimensions, as [6] or [2, 3, 1] do from [2, 3],
  /// and [3, 2] does not. Each place at which a dimension ends has a few pseudo-random marks.
  void set_shape(std::span<const std::int64_t> shape) {
    std::int64_t before = 1;
    for (const std::int64_t extent : shape) {
      for (int mark = 0; mark < 3 && before > 1 && extent > 1; ++mark)
        shape_marks |= 1U << hash_combine(mark, before) % 27;
      before *= extent;
    }
    most_shape_marks = std::popcount<std::uint32_t>(shape_marks);
  }
  /// Whether no rank has all the dimensions that the others have.
  [[nodiscard]] bool shapes_conflict() const {
    return std::popcount<std::uint32_t>(shape_marks) > static_cast<int>(most_shape_marks);
  }

  void merge(const CheckHeader& other) {
    if (!has(calling)) {
      digest = other.digest;
      join_tag = other.join_tag;
    }
    set(mismatch, other.has(calling) && digest != other.digest);
    if (fingerprint == 0) fingerprint = other.fingerprint;
    set(fingerprints_differ, other.fingerprint != 0 && fingerprint != other.fingerprint);
    count += other.count;
    first_rank = std::min(first_rank, other.first_rank);
    deferred_ready = std::min(deferred_ready, other.deferred_ready);
    deferred_started = std::max(deferred_started, other.deferred_started);
    flags |= other.flags;
    shape_marks |= other.shape_marks;
    most_shape_marks = std::max<std::uint32_t>(most_shape_marks, other.most_shape_marks);
  }
};

}  // namespace lockstep::detail
