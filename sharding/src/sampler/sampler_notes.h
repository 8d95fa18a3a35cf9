#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>

namespace lockstep::detail {

/// What the program has taken from its samplers since the last training step began. A sampler does
/// not communicate, so the step compares this between the ranks.
class SamplerNotes {
 public:
  struct Taken {
    /// Tells apart the samplers of a program, alike on every rank.
    std::uint64_t sampler;
    std::int64_t epoch;
  };
  struct Notes {
    /// The newest epoch with a random order.
    std::optional<Taken> epoch{};
    bool had_empty_share = false;
    /// A share with rows has come after an empty one.
    bool passed_empty_share = false;
  };

  static SamplerNotes& of_process() {
    static SamplerNotes notes;
    return notes;
  }

  void note_epoch(Taken taken) {
    const std::scoped_lock lock(mutex_);
    notes_.epoch = taken;
  }

  void note_share(bool is_empty) {
    const std::scoped_lock lock(mutex_);
    notes_.passed_empty_share |= notes_.had_empty_share && !is_empty;
    notes_.had_empty_share |= is_empty;
  }

  Notes take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(notes_, {});
  }

 private:
  std::mutex mutex_;
  Notes notes_;
};

}  // namespace lockstep::detail
