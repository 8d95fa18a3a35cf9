#pragma once

#include <vector>

#include <lockstep/evaluate.h>
#include <lockstep/filler.h>

#include "comm/internal/group.h"
#include "sharding/src/model/torchscript.h"

namespace lockstep::detail {

/// How to trace a model for `mc_dropout`.
inline constexpr std::string_view kTraceForDropout =
    "Before torch.jit.trace, call model.train() and then eval() on each normalisation layer; or "
    "export with torch.jit.script.";

/// Sets a model's mode for as long as it lives, and then gives each module its own mode back.
class ModeGuard {
 public:
  enum class Mode {
    evaluation,
    /// Training, but for normalisation layers.
    dropout,
  };

  ModeGuard(const ModelRef& model, Mode mode);
  ModeGuard(const ModeGuard&) = delete;
  ModeGuard& operator=(const ModeGuard&) = delete;
  ~ModeGuard();

  /// Sets an error for a layer that a trace keeps in training mode, where it should not be. If the
  /// model's author may have meant it, rank 0 warns instead.
  void check_trace(const CheckedGroup& group, CollectiveCall& call) const;
  /// Null if there is none.
  [[nodiscard]] ModuleView::Ptr model() const {
    return modules_.empty() ? nullptr : modules_.front().first;
  }
  /// A dropout that a trace keeps off; null if there is none.
  [[nodiscard]] const FixedMode* dropout_fixed_off() const;

 private:
  Mode mode_;
  /// Parents first, each with whether it was training.
  std::vector<std::pair<ModuleView::Ptr, bool>> modules_;
  std::vector<FixedMode> fixed_;
  /// The loop may run within a training step whose batch is a filler.
  FillerMark rows_count_{false};
};

}  // namespace lockstep::detail
