#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include <lockstep/data_parallel.h>

namespace lockstep::detail {

/// The state of dynamic loss scaling. Every rank sees the same sums, so all of them keep one scale.
class LossScaler {
 public:
  /// What a checkpoint keeps.
  struct State {
    double scale;
    std::int64_t good_steps;
  };

  explicit LossScaler(std::optional<LossScaling> options)
      : options_(options), scale_(options ? options->initial_scale : 1) {}

  [[nodiscard]] bool enabled() const { return options_.has_value(); }
  [[nodiscard]] double scale() const { return scale_; }

  [[nodiscard]] std::optional<State> state() const {
    return enabled() ? std::optional(State{scale_, good_steps_}) : std::nullopt;
  }
  void restore(const State& state) {
    if (!enabled()) return;
    scale_ = std::clamp(state.scale, kLeast, kMost);
    good_steps_ = std::min(state.good_steps, options_->growth_interval - 1);
  }

  void update(bool overflowed) {
    good_steps_ = overflowed ? 0 : good_steps_ + 1;
    if (overflowed) {
      scale_ = std::max(scale_ / 2, kLeast);
    } else if (good_steps_ == options_->growth_interval) {
      scale_ = std::min(scale_ * 2, kMost);
      good_steps_ = 0;
    }
  }

 private:
  /// Keep the scale and its inverse within float, through any run of good or bad steps.
  static constexpr double kLeast = 0x1p-24;
  static constexpr double kMost = 0x1p64;

  std::optional<LossScaling> options_;
  double scale_;
  std::int64_t good_steps_ = 0;
};

}  // namespace lockstep::detail
