#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "sharding/src/model/model_view.h"

namespace lockstep::detail {

/// Some consecutive elements of a tensor, counted in row-major order.
struct Range {
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  /// What it has of `part`, counted from the start of that. The size is 0 or less if nothing.
  [[nodiscard]] Range within(Range part) const {
    return {std::max(begin, part.begin) - part.begin, std::min(end, part.end) - part.begin};
  }
};

/// How one parameter is divided among the ranks, in their order. Every parameter is, so the shares
/// are even whichever are huge, frozen or unused. Checkpoints rely on `of`, so it must never
/// change.
class Partition {
 public:
  /// The remainders of small parameters go round-robin, so that rank 0 does not get them all.
  static std::vector<Partition> of_all(std::span<const NamedTensor> parameters, int ranks) {
    std::vector<Partition> partitions;
    std::int64_t turn = 0;
    for (const NamedTensor& parameter : parameters) {
      partitions.push_back({parameter.tensor.numel(), ranks, turn});
      if (!partitions.back().is_large()) turn = (turn + parameter.tensor.numel()) % ranks;
    }
    return partitions;
  }

  Partition(std::int64_t numel, std::int64_t ranks, std::int64_t turn)
      : numel_(numel), ranks_(ranks), turn_(turn) {}

  bool operator==(const Partition&) const = default;

  /// Whether it is worth a collective of its own. All its parts then start at multiples of
  /// `widest()`, as a reduce-scatter needs.
  [[nodiscard]] bool is_large() const { return numel_ >= kLarge; }
  [[nodiscard]] std::int64_t widest() const { return (numel_ + ranks_ - 1) / ranks_; }
  [[nodiscard]] std::int64_t padded_numel() const { return widest() * ranks_; }
  [[nodiscard]] std::int64_t turn() const { return turn_; }
  [[nodiscard]] Range of(int rank) const { return {begin_of(rank), begin_of(rank + 1)}; }

 private:
  static constexpr std::int64_t kLarge = 1 << 16;

  [[nodiscard]] std::int64_t begin_of(std::int64_t rank) const {
    if (is_large()) return std::min(numel_, rank * widest());
    const std::int64_t odd = numel_ % ranks_;
    const std::int64_t from_turn = std::clamp<std::int64_t>(rank - turn_, 0, odd);
    const std::int64_t wrapped = std::clamp<std::int64_t>(turn_ + odd - ranks_, 0, rank);
    return rank * (numel_ / ranks_) + from_turn + wrapped;
  }

  std::int64_t numel_;
  std::int64_t ranks_;
  /// The first rank that gets an element of the remainder.
  std::int64_t turn_;
};

}  // namespace lockstep::detail
