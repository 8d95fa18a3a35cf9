#include "metrics/src/loop/modes.h"

#include <algorithm>

#include <fmt/format.h>

#include "comm/internal/text.h"

namespace lockstep::detail {

ModeGuard::ModeGuard(const ModelRef& model, Mode mode) : mode_(mode) {
  const auto add = [this](const std::string& /*path*/, const ModuleView::Ptr& module) {
    modules_.emplace_back(module, module->is_training());
  };
  if (model.view) walk(model.view, add);
  if (model.module != nullptr) walk(ModuleView::of(*model.module), add);
  if (model.script != nullptr) {
    walk(ModuleView::of(*model.script), add);
    fixed_ = find_fixed_modes(*model.script);
  }
  for (const auto& [module, was_training] : modules_) {
    module->set_training(mode == Mode::dropout && !module->find("running_mean") &&
                         module->type_name().find("BatchNorm") == std::string::npos);
  }
}

ModeGuard::~ModeGuard() {
  for (const auto& [module, was_training] : modules_) module->set_training(was_training);
}

void ModeGuard::check_trace(const CheckedGroup& group, CollectiveCall& call) const {
  const auto is_certain = [](const FixedMode& fixed) {
    return fixed.is_traced && fixed.always_runs;
  };
  const FixedMode* worst = nullptr;
  for (const FixedMode& fixed : fixed_) {
    if (!fixed.is_training || (fixed.is_dropout && mode_ == Mode::dropout)) continue;
    if (worst == nullptr || (is_certain(fixed) && !is_certain(*worst))) worst = &fixed;
  }
  if (worst == nullptr) return;
  const std::string text = fmt::format(
      "expected {} in evaluation mode, got that of '{}' fixed in training mode, as a trace keeps "
      "it for good. {}",
      worst->is_dropout ? "dropout" : "normalisation", worst->module,
      mode_ == Mode::dropout
          ? kTraceForDropout
          : "Call model.eval() before torch.jit.trace, or export with torch.jit.script.");
  if (is_certain(*worst)) {
    call.set_error(text);
  } else if (group.rank() == 0) {
    advise(fmt::format("in {}: {}", call.describe(), text));
  }
}

const FixedMode* ModeGuard::dropout_fixed_off() const {
  const auto found = std::ranges::find_if(
      fixed_, [](const FixedMode& fixed) { return fixed.is_dropout && !fixed.is_training; });
  return found == fixed_.end() ? nullptr : &*found;
}

}  // namespace lockstep::detail
