#pragma once

#include <algorithm>
#include <utility>

#include "sharding/src/sampler/sample_order.h"

namespace lockstep::detail {

struct SamplerPlan {
  std::int64_t num_samples;
  SamplerOptions options;
  int rank;
  int ranks;
  std::unique_ptr<const SampleOrder> order;

  [[nodiscard]] std::int64_t num_batches() const {
    const bool has_short_batch = num_samples % options.global_batch_size != 0 && !options.drop_last;
    return num_samples / options.global_batch_size + (has_short_batch ? 1 : 0);
  }

  /// Where this rank's rows start in a global batch of `rows`, and how many they are.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> share_of(std::int64_t rows) const {
    const auto busy = std::clamp<std::int64_t>(rows / options.min_rows_per_rank, 1, ranks);
    if (rank >= busy) return {rows, 0};
    const std::int64_t each = rows / busy;
    const std::int64_t extra = rows % busy;
    return {rank * each + std::min<std::int64_t>(rank, extra), each + (rank < extra ? 1 : 0)};
  }
};

}  // namespace lockstep::detail
