#include "sharding/src/optimizer/update_rules.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_addcdiv.h>
#include <ATen/ops/_foreach_addcmul.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_sqrt.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/scalar_tensor.h>

namespace lockstep::detail {
namespace {

using Tensors = Operands::Tensors;
using InitialState = UpdateRule::InitialState;

Tensors decayed_gradients(const Hyperparameters& options, const Operands& operands) {
  const double decay = options.at("weight_decay");
  return decay == 0 ? operands.gradients
                    : at::_foreach_add(operands.gradients, operands.weights, decay);
}

/// sqrt(squares) + eps.
Tensors denominators(const Hyperparameters& options, const Tensors& squares) {
  Tensors roots = at::_foreach_sqrt(squares);
  at::_foreach_add_(roots, options.at("eps"));
  return roots;
}

InitialState sgd_state(const Hyperparameters& options, const Hyperparameters& /*defaults*/) {
  return options.at("momentum") != 0 ? InitialState{{"momentum_buffer", 0}} : InitialState{};
}

void apply_sgd(const Hyperparameters& options, const Operands& operands) {
  Tensors direction = decayed_gradients(options, operands);
  if (const double momentum = options.at("momentum"); momentum != 0) {
    const Tensors& velocity = operands.state.at("momentum_buffer");
    if (operands.step == 1) {
      at::_foreach_copy_(velocity, direction);
    } else {
      at::_foreach_mul_(velocity, momentum);
      at::_foreach_add_(velocity, direction, 1 - options.at("dampening"));
    }
    direction =
        options.at("nesterov") != 0 ? at::_foreach_add(direction, velocity, momentum) : velocity;
  }
  at::_foreach_add_(operands.weights, direction, -options.at("lr"));
}

InitialState adam_state(const Hyperparameters& options, const Hyperparameters& /*defaults*/) {
  InitialState state{{"exp_avg", 0}, {"exp_avg_sq", 0}};
  if (options.at("amsgrad") != 0) state["max_exp_avg_sq"] = 0;
  return state;
}

template <bool DecouplesDecay>
void apply_adam(const Hyperparameters& options, const Operands& operands) {
  const bool amsgrad = options.at("amsgrad") != 0;
  const at::Tensor step =
      at::scalar_tensor(operands.step, operands.weights.front().options().dtype(at::kFloat));
  const auto fused = [](const auto&... arguments) {
    DecouplesDecay ? at::_fused_adamw_(arguments...) : at::_fused_adam_(arguments...);
  };
  fused(operands.weights, operands.gradients, operands.state.at("exp_avg"),
        operands.state.at("exp_avg_sq"), amsgrad ? operands.state.at("max_exp_avg_sq") : Tensors(),
        Tensors(operands.weights.size(), step), options.at("lr"), options.at("beta1"),
        options.at("beta2"), options.at("weight_decay"), options.at("eps"), amsgrad,
        /*maximize=*/false);
}

InitialState rmsprop_state(const Hyperparameters& options, const Hyperparameters& /*defaults*/) {
  InitialState state{{"square_avg", 0}};
  if (options.at("momentum") > 0) state["momentum_buffer"] = 0;
  if (options.at("centered") != 0) state["grad_avg"] = 0;
  return state;
}

void apply_rmsprop(const Hyperparameters& options, const Operands& operands) {
  const Tensors gradients = decayed_gradients(options, operands);
  const double alpha = options.at("alpha");
  Tensors squares = operands.state.at("square_avg");
  at::_foreach_mul_(squares, alpha);
  at::_foreach_addcmul_(squares, gradients, gradients, 1 - alpha);
  if (options.at("centered") != 0) {
    const Tensors& means = operands.state.at("grad_avg");
    at::_foreach_mul_(means, alpha);
    at::_foreach_add_(means, gradients, 1 - alpha);
    squares = at::_foreach_addcmul(squares, means, means, -1);
  }
  const Tensors scales = denominators(options, squares);
  if (const double momentum = options.at("momentum"); momentum > 0) {
    const Tensors& velocity = operands.state.at("momentum_buffer");
    at::_foreach_mul_(velocity, momentum);
    at::_foreach_addcdiv_(velocity, gradients, scales, 1);
    at::_foreach_add_(operands.weights, velocity, -options.at("lr"));
  } else {
    at::_foreach_addcdiv_(operands.weights, gradients, scales, -options.at("lr"));
  }
}

/// LibTorch reads the starting value from the defaults, and not from the parameter's group.
InitialState adagrad_state(const Hyperparameters& /*options*/, const Hyperparameters& defaults) {
  return {{"sum", defaults.at("initial_accumulator_value")}};
}

void apply_adagrad(const Hyperparameters& options, const Operands& operands) {
  const Tensors gradients = decayed_gradients(options, operands);
  const Tensors& squares = operands.state.at("sum");
  const double rate =
      options.at("lr") / (1 + static_cast<double>(operands.step - 1) * options.at("lr_decay"));
  at::_foreach_addcmul_(squares, gradients, gradients, 1);
  at::_foreach_addcdiv_(operands.weights, gradients, denominators(options, squares), -rate);
}

}  // namespace

const UpdateRule sgd_rule{sgd_state, apply_sgd, /*counts_steps=*/false};
const UpdateRule adam_rule{adam_state, apply_adam<false>};
const UpdateRule adamw_rule{adam_state, apply_adam<true>};
const UpdateRule rmsprop_rule{rmsprop_state, apply_rmsprop};
const UpdateRule adagrad_rule{adagrad_state, apply_adagrad};

}  // namespace lockstep::detail
