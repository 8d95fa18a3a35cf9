#include "metrics/src/loop/modes.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

namespace lockstep::detail {

void ModeGuard::add(torch::nn::Module& module) {
  const bool normalises = module.name().find("BatchNorm") != std::string::npos ||
                          module.named_buffers(/*recurse=*/false).contains("running_mean");
  switches_.push_back({[&module](bool on) { module.train(on); }, module.is_training(), normalises});
  for (const auto& child : module.children()) add(*child);
}

void ModeGuard::add(const torch::jit::Module& model) {
  for (torch::jit::Module module : model.modules()) {
    // A frozen module has no mode.
    if (!module.hasattr("training")) continue;
    switches_.push_back({[module](bool on) mutable { module.setattr("training", on); },
                         module.is_training(), module.hasattr("running_mean")});
  }
}

ModeGuard::ModeGuard(ModelRef model, Mode mode) {
  if (model.module != nullptr) add(*model.module);
  if (model.script != nullptr) add(*model.script);
  for (const Switch& each : switches_) each.train(mode == Mode::dropout && !each.normalises);
}

ModeGuard::~ModeGuard() {
  for (const Switch& each : switches_) each.train(each.was_training);
}

}  // namespace lockstep::detail
