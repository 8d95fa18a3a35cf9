#include "metrics/src/loop/modes.h"

#include <algorithm>

#include <fmt/format.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include "comm/src/util/text.h"

namespace lockstep::detail {

void ModeGuard::add(torch::nn::Module& module) {
  const bool normalises = module.name().find("BatchNorm") != std::string::npos ||
                          module.named_buffers(/*recurse=*/false).contains("running_mean");
  switches_.push_back({[&module](bool on) { module.train(on); }, module.is_training(), normalises});
  for (const auto& child : module.children()) add(*child);
}

void ModeGuard::add(const torch::jit::Module& model) {
  fixed_ = find_fixed_modes(model);
  for (torch::jit::Module module : model.modules()) {
    // A frozen module has no mode.
    if (!module.hasattr("training")) continue;
    switches_.push_back({[module](bool on) mutable { module.setattr("training", on); },
                         module.is_training(), module.hasattr("running_mean")});
  }
}

ModeGuard::ModeGuard(ModelRef model, Mode mode) : mode_(mode) {
  if (model.module != nullptr) add(*model.module);
  if (model.script != nullptr) add(*model.script);
  for (const Switch& each : switches_) each.train(mode == Mode::dropout && !each.normalises);
}

ModeGuard::~ModeGuard() {
  for (const Switch& each : switches_) each.train(each.was_training);
}

void ModeGuard::check_trace(const GroupImpl& group, CollectiveCall& call) const {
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
    notify(fmt::format("in {}: {}", call.describe(), text));
  }
}

const FixedMode* ModeGuard::dropout_fixed_off() const {
  const auto found = std::ranges::find_if(
      fixed_, [](const FixedMode& fixed) { return fixed.is_dropout && !fixed.is_training; });
  return found == fixed_.end() ? nullptr : &*found;
}

}  // namespace lockstep::detail
