#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <torch/optim/optimizer.h>

#include "sharding/src/optimizer/fused_update.h"

namespace lockstep::detail {

namespace optim = torch::optim;

/// One of LibTorch's element-wise optimizers, whose options and state have no common interface.
class Algorithm {
 public:
  static constexpr std::string_view kNames = "SGD, Adam, AdamW, RMSprop or Adagrad";

  /// By the type of an optimizer or of its options. Null for any other kind.
  static const Algorithm* of(const std::type_info& type);
  static const Algorithm* named(std::string_view name);

  Algorithm(std::string_view name, const UpdateRule& rule) : name(name), rule(rule) {}
  virtual ~Algorithm() = default;

  [[nodiscard]] virtual bool has_type(const std::type_info& type) const = 0;
  [[nodiscard]] virtual std::unique_ptr<optim::OptimizerOptions> default_options() const = 0;
  /// Throws if LibTorch's optimizer rejects them.
  virtual void validate(const optim::OptimizerOptions& defaults) const = 0;

  [[nodiscard]] virtual Hyperparameters settings_of(
      const optim::OptimizerOptions& options) const = 0;
  /// `settings` has the names that `settings_of` gives.
  virtual void apply(const Hyperparameters& settings, optim::OptimizerOptions& options) const = 0;

  /// Whether `moments` has all that a step relies on, whatever the options.
  [[nodiscard]] virtual bool is_complete(const Moments& moments) const = 0;
  [[nodiscard]] virtual Moments moments_of(const optim::OptimizerParamState& state) const = 0;
  [[nodiscard]] virtual std::unique_ptr<optim::OptimizerParamState> state_of(
      const Moments& moments) const = 0;

  /// Gives a parameter that has no state what the optimizer's constructor would have given it.
  virtual void admit(optim::Optimizer& optimizer, const at::Tensor& parameter) const = 0;

  std::string_view name;
  const UpdateRule& rule;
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
