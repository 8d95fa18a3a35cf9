#pragma once

#include <cstdint>
#include <functional>

#include <lockstep/evaluate.h>

#include "comm/internal/group.h"
#include "sharding/src/model/torchscript.h"

namespace lockstep::detail {

struct Loop {
  std::int64_t num_samples;
  std::int64_t max_rows;
  /// How often each sample goes through the model.
  std::int64_t draws;
  bool show_progress;
  std::function<void(std::int64_t done)> on_progress;
  /// Computes a batch in passes of at most `limit` rows. It may be abandoned and tried again.
  std::function<void(const at::Tensor& rows, std::int64_t limit)> forward;
  RowVisitor consume;
  bool balance = false;
  bool check_replicas = true;
  bool keep_step = false;
  /// May be null.
  ModuleView::Ptr model{};
};

/// Collective. The loop behind `evaluate` and `mc_dropout`, without gradients.
LoopResult run_loop(CheckedGroup& group, CollectiveCall call, const Loop& loop);

}  // namespace lockstep::detail
