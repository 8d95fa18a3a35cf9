#pragma once

#include <functional>
#include <vector>

#include <lockstep/evaluate.h>

namespace lockstep::detail {

/// Sets a model's mode for as long as it lives, and then gives each module its own mode back.
class ModeGuard {
 public:
  enum class Mode {
    evaluation,
    /// Training, but for normalisation layers.
    dropout,
  };

  ModeGuard(ModelRef model, Mode mode);
  ModeGuard(const ModeGuard&) = delete;
  ModeGuard& operator=(const ModeGuard&) = delete;
  ~ModeGuard();

 private:
  struct Switch {
    /// Also sets the module's children, which therefore come after it.
    std::function<void(bool)> train;
    bool was_training;
    bool normalises;
  };

  void add(torch::nn::Module& module);
  void add(const torch::jit::Module& model);

  std::vector<Switch> switches_;
};

}  // namespace lockstep::detail
