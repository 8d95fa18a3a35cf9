#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <torch/optim/optimizer.h>

#include "sharding/src/optimizer/fused_update.h"

namespace lockstep::detail {

namespace optim = torch::optim;

struct NoOptions final : optim::OptimizerOptions {
  [[nodiscard]] std::unique_ptr<optim::OptimizerOptions> clone() const override {
    return std::make_unique<NoOptions>();
  }
};

/// One of LibTorch's element-wise optimizers, whose options and state have no common interface.
/// The base class stands for any other optimizer, of which the core knows only the name.
class Algorithm {
 public:
  static constexpr std::string_view kNames = "SGD, Adam, AdamW, RMSprop or Adagrad";

  /// By the type of an optimizer or of its options. Null for any other kind.
  static const Algorithm* of(const std::type_info& type);
  static const Algorithm* named(std::string_view name);

  explicit Algorithm(std::string_view name, const UpdateRule& rule = {}) : name(name), rule(rule) {}
  virtual ~Algorithm() = default;

  [[nodiscard]] virtual bool has_type(const std::type_info& /*type*/) const { return false; }
  [[nodiscard]] virtual std::unique_ptr<optim::OptimizerOptions> default_options() const {
    return std::make_unique<NoOptions>();
  }
  /// Throws if LibTorch's optimizer rejects them.
  virtual void validate(const optim::OptimizerOptions& /*defaults*/) const {}

  [[nodiscard]] virtual Hyperparameters settings_of(const optim::OptimizerOptions&) const {
    return {};
  }
  /// The settings have the names that `settings_of` gives.
  virtual void apply(const Hyperparameters&, optim::OptimizerOptions&) const {}

  /// Whether the moments have all that a step relies on, whatever the options.
  [[nodiscard]] virtual bool is_complete(const Moments&) const { return false; }
  [[nodiscard]] virtual Moments moments_of(const optim::OptimizerParamState&) const { return {}; }
  [[nodiscard]] virtual std::unique_ptr<optim::OptimizerParamState> state_of(const Moments&) const {
    return nullptr;
  }

  /// Gives a parameter that has no state what the optimizer's constructor would have given it.
  virtual void admit(optim::Optimizer&, const at::Tensor& /*parameter*/) const {}

  std::string name;
  UpdateRule rule;
  /// Every name that `Moments::tensors` may have.
  std::vector<std::string> quantities;
};

/// Holds, for a checkpoint, the options and state of an optimizer that steps in another language.
class ExternalOptimizer final : public optim::Optimizer {
 public:
  /// `algorithm` must outlive it.
  explicit ExternalOptimizer(const Algorithm& algorithm)
      : Optimizer(std::vector<optim::OptimizerParamGroup>(), algorithm.default_options()),
        algorithm(algorithm) {}

  at::Tensor step(LossClosure /*closure*/) override { return {}; }

  const Algorithm& algorithm;
};

}  // namespace lockstep::detail
