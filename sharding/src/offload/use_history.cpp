#include "sharding/src/offload/use_history.h"

#include <algorithm>
#include <ranges>

namespace lockstep::detail {

UseHistory::UseHistory(int weights) : times_(weights) {
  for (int weight = 0; weight < weights; ++weight) append(weight);
  for (int weight = weights - 1; weight >= 0; --weight) append(weight);
}

void UseHistory::add(int weight) {
  const bool was_expected = next() < end() && at(next()) == weight;
  cursor_ = was_expected ? next() : best_match(weight);
  right_guesses_ = was_expected ? right_guesses_ + 1 : 0;
  append(weight);
}

UseHistory::Time UseHistory::next_use(int weight) const {
  const auto found = std::ranges::upper_bound(times_[weight], cursor_);
  return found == times_[weight].end() ? kNever : *found;
}

void UseHistory::append(int weight) {
  // Room for a few steps that each run several passes.
  constexpr std::size_t kUsesForEachWeight = 32;
  times_[weight].push_back(end());
  uses_.push_back(weight);
  if (uses_.size() <= kUsesForEachWeight * times_.size()) return;
  std::vector<Time>& oldest = times_[uses_.front()];
  oldest.erase(oldest.begin());
  uses_.pop_front();
  cursor_ = std::max(cursor_, first_++);
}

UseHistory::Time UseHistory::best_match(int weight) const {
  constexpr int kCandidates = 32;
  constexpr Time kLongestRun = 256;
  Time best = end();
  Time longest = -1;
  for (const Time time : times_[weight] | std::views::reverse | std::views::take(kCandidates)) {
    Time run = 0;
    while (run < std::min(kLongestRun, time - first_) && at(time - run - 1) == at(end() - run - 1))
      ++run;
    if (run > longest) best = time;
    longest = std::max(longest, run);
  }
  return best;
}

}  // namespace lockstep::detail
