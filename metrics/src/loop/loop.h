#pragma once

#include <cstdint>
#include <functional>

#include "metrics/src/loop/modes.h"

namespace lockstep::detail {

struct Loop {
  std::int64_t num_samples;
  EvaluateOptions options;
  /// How often each sample goes through the model.
  std::int64_t draws = 1;
  /// Computes a batch in passes of at most `limit` rows. It may be abandoned and tried again.
  std::function<void(const at::Tensor& rows, std::int64_t limit)> forward;
  RowVisitor consume;
};

/// Collective. The loop behind `evaluate` and `mc_dropout`, without gradients.
LoopResult run_loop(CheckedGroup& group, CollectiveCall call, const ModeGuard& modes,
                    const Loop& loop);

}  // namespace lockstep::detail
