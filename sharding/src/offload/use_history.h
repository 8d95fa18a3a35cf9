#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <limits>
#include <vector>

namespace lockstep::detail {

/// Predicts the order in which a program will use its weights, without knowing what a pass is.
///
/// It lists the uses so far, and keeps a *cursor* at the earlier use that best matches the latest.
/// What followed the cursor then is expected to follow now. In a steady loop the cursor stays one
/// step behind, whether that step is forward and backward, a recomputation or one token.
class UseHistory {
 public:
  /// Counts the uses from the start.
  using Time = std::int64_t;
  static constexpr Time kNever = std::numeric_limits<Time>::max();

  /// The first guess is that the weights are used in order, and then backwards.
  explicit UseHistory(int weights);

  void add(int weight);

  /// The expected uses start here.
  [[nodiscard]] Time next() const { return cursor_ + 1; }
  /// The end of the uses that are worth a copy. It moves out with each right guess, so that a model
  /// without a pattern, such as a mixture of experts, wastes few copies.
  [[nodiscard]] Time horizon() const { return std::min(end(), next() + 1 + right_guesses_); }
  [[nodiscard]] int at(Time time) const { return uses_[time - first_]; }
  /// The first of the expected uses of `weight`.
  [[nodiscard]] Time next_use(int weight) const;

 private:
  [[nodiscard]] Time end() const { return first_ + std::ssize(uses_); }
  void append(int weight);
  /// The earlier use of `weight` that has the longest run of the latest uses before it.
  [[nodiscard]] Time best_match(int weight) const;

  std::deque<int> uses_;
  Time first_ = 0;
  Time cursor_ = -1;
  /// Since the last wrong one.
  Time right_guesses_ = 0;
  /// For each weight, its times in `uses_`.
  std::vector<std::vector<Time>> times_;
};

}  // namespace lockstep::detail
