#pragma once

#include <lockstep/group.h>

namespace lockstep {

/// For as long as it lives, SIGTERM and a first Ctrl-C do not end this process, but ask the job to
/// stop.
///
///     if (stop.requested()) {
///       checkpoints.save({.step = step});
///       break;
///     }
///
/// Whoever sends SIGTERM usually sends SIGKILL a little later, so ask in every step.
class LOCKSTEP_API StopSignal {
 public:
  /// Does not communicate.
  [[nodiscard]] explicit StopSignal(const Group& group);
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  /// Puts back what the signals did before.
  ~StopSignal();

  /// Collective. Whether any rank has had either since this object was made, so that all ranks
  /// learn it in the same call. Does not wait for the GPU.
  [[nodiscard]] bool requested(CallSite site = {}) const;

 private:
  Group group_;
  unsigned signals_at_start_;
};

}  // namespace lockstep
