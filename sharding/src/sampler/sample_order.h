#pragma once

#include <mutex>
#include <span>
#include <vector>

#include <lockstep/sampler.h>

namespace lockstep::detail {

/// Which sample stands at each position of each epoch. It knows nothing of ranks. A resumed run
/// relies on getting the same order, so this must never change.
class SampleOrder {
 public:
  /// Throws for bad weights or lengths.
  SampleOrder(std::int64_t num_samples, const SamplerOptions& options);

  /// Writes the samples from position `start` on. They lie within one global batch.
  void fill(std::int64_t epoch, std::int64_t start, std::span<std::int64_t> rows) const;

  /// Of their values; 0 if there are none.
  [[nodiscard]] std::uint64_t weights_hash() const;
  [[nodiscard]] std::uint64_t lengths_hash() const;
  /// Whether the seed matters.
  [[nodiscard]] bool is_random() const { return shuffle_ || !running_weights_.empty(); }

 private:
  /// The positions from `start` on, grouped by length.
  struct Window {
    std::uint64_t key = 0;
    std::int64_t start = -1;
    std::vector<std::int64_t> rows{};
  };

  /// As `fill`, before any grouping by length.
  void draw(std::uint64_t key, std::int64_t start, std::span<std::int64_t> rows) const;
  [[nodiscard]] Window group_by_length(std::uint64_t key, std::int64_t start,
                                       std::int64_t batches) const;

  std::int64_t num_samples_;
  std::int64_t batch_size_;
  bool shuffle_;
  std::uint64_t seed_;
  std::vector<double> running_weights_;
  std::vector<double> lengths_;
  mutable std::mutex mutex_;
  /// The one that was used last.
  mutable Window window_;
};

}  // namespace lockstep::detail
