#pragma once

#include <algorithm>
#include <vector>

namespace lockstep::python {

/// c10d numbers a group's ranks in the order of the user's list, and the core in ascending order.
class RankOrder {
 public:
  explicit RankOrder(const std::vector<int>& world_ranks) {
    for (const int own : world_ranks) {
      const auto below = std::ranges::count_if(world_ranks, [&](int rank) { return rank < own; });
      places_.push_back(static_cast<int>(below));
    }
  }

  /// A rank that is not of the group stays as it is, for the core to refuse.
  [[nodiscard]] int in_core(std::int64_t rank) const {
    return rank >= 0 && rank < std::ssize(places_) ? places_[rank] : static_cast<int>(rank);
  }
  [[nodiscard]] int in_c10d(int rank) const {
    return static_cast<int>(std::ranges::find(places_, rank) - places_.begin());
  }
  [[nodiscard]] bool is_ascending() const { return std::ranges::is_sorted(places_); }

 private:
  std::vector<int> places_;
};

}  // namespace lockstep::python
