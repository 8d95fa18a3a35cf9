#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include <ATen/record_function.h>

#include "comm/internal/launcher/profile_summary.h"

namespace lockstep::detail {

/// Shows its lifetime in `torch.profiler` and the like, as "lockstep::OPERATION".
class ProfilerRange {
 public:
  explicit ProfilerRange(std::string_view operation) {
    auto observers = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    if (!observers) return;
    record_ = std::make_unique<at::RecordFunction>(std::move(*observers));
    record_->before(std::string("lockstep::").append(operation),
                    c10::ArrayRef<const c10::IValue>());
  }

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

/// Runs `fetch`, which waits for a weight that is to multiply `tokens` rows, and times it in
/// Lockstep's own profile, if that is on.
void profile_fetch(std::int64_t tokens, const std::function<void()>& fetch);
/// Marks the end of a step in Lockstep's own profile, if that is on. `weight` is this rank's work.
void end_profiled_step(double weight);
/// These two turn the profile on. Neither waits for the GPU after that.
std::int64_t count_profiled_steps(c10::Device device);
RankTimes profiled_times(c10::Device device);

}  // namespace lockstep::detail
