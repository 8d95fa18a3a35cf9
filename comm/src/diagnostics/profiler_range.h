#pragma once

#include <memory>
#include <string>
#include <string_view>

#include <ATen/record_function.h>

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

}  // namespace lockstep::detail
