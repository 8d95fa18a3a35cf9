#pragma once

#include "sharding/src/sampler/sample_order.h"
#include "sharding/src/sampler/shares.h"

namespace lockstep::detail {

struct SamplerPlan {
  std::int64_t num_samples;
  SamplerOptions options;
  std::unique_ptr<const SampleOrder> order;
  std::unique_ptr<Shares> shares;

  [[nodiscard]] std::int64_t num_batches() const {
    const bool has_short_batch = num_samples % options.global_batch_size != 0 && !options.drop_last;
    return num_samples / options.global_batch_size + (has_short_batch ? 1 : 0);
  }
};

}  // namespace lockstep::detail
