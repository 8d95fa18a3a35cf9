#pragma once

#include <map>
#include <mutex>
#include <vector>

#include <lockstep/sampler.h>

#include "comm/internal/group.h"

namespace lockstep::detail {

/// How each global batch is split among the ranks. A batch that has been given out keeps its split,
/// so that all ranks agree on it, however far ahead their loaders are.
class Shares {
 public:
  /// An epoch, and a batch in it.
  using Position = std::pair<std::int64_t, std::int64_t>;

  /// This rank's rows of a global batch.
  struct Part {
    std::int64_t first;
    std::int64_t count;
    /// The rank has no rows of its own, and these are another's.
    bool is_filler;
    /// All ranks have as many rows.
    bool is_even;
  };

  /// Throws for bad shares or limits.
  Shares(CheckedGroup& group, std::int64_t num_samples, const SamplerOptions& options);

  /// For a global batch of `rows`.
  [[nodiscard]] Part own_part(Position batch, std::int64_t rows);

  /// As in `Sampler`.
  void balance(CallSite site);
  [[nodiscard]] std::vector<std::int64_t> rows_per_rank();

 private:
  struct Split {
    std::vector<double> shares;
    /// Of a whole batch.
    std::vector<std::int64_t> rows;
  };

  [[nodiscard]] std::vector<std::int64_t> deal(std::int64_t rows,
                                               const std::vector<double>& shares) const;

  std::shared_ptr<CheckedGroup> group_;
  std::int64_t whole_batch_;
  std::int64_t least_rows_;
  std::vector<std::int64_t> most_rows_;

  std::mutex mutex_;
  /// By the first batch that each is for.
  std::map<Position, Split> splits_;
  Position first_unused_{INT64_MIN, 0};
  /// The timeline's step at which the newest split was made, once it measures.
  std::optional<std::int64_t> split_at_step_;
};

}  // namespace lockstep::detail
