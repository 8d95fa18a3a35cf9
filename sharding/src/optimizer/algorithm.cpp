#include "sharding/src/optimizer/algorithm.h"

#include <array>
#include <type_traits>

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace lockstep::detail {
namespace {

// The names below are part of the checkpoint format.

template <class Options, class Visit>
void for_each_setting(Options& options, Visit visit) {
  using Plain = std::remove_const_t<Options>;
  visit("lr", options.lr());
  visit("weight_decay", options.weight_decay());
  if constexpr (std::is_same_v<Plain, optim::SGDOptions>) {
    visit("momentum", options.momentum());
    visit("dampening", options.dampening());
    visit("nesterov", options.nesterov());
  } else if constexpr (std::is_same_v<Plain, optim::RMSpropOptions>) {
    visit("alpha", options.alpha());
    visit("eps", options.eps());
    visit("momentum", options.momentum());
    visit("centered", options.centered());
  } else if constexpr (std::is_same_v<Plain, optim::AdagradOptions>) {
    visit("lr_decay", options.lr_decay());
    visit("initial_accumulator_value", options.initial_accumulator_value());
    visit("eps", options.eps());
  } else {
    visit("beta1", std::get<0>(options.betas()));
    visit("beta2", std::get<1>(options.betas()));
    visit("eps", options.eps());
    visit("amsgrad", options.amsgrad());
  }
}

template <class State, class Visit>
void for_each_tensor(State& state, Visit visit) {
  using Plain = std::remove_const_t<State>;
  if constexpr (std::is_same_v<Plain, optim::SGDParamState>) {
    visit("momentum_buffer", state.momentum_buffer());
  } else if constexpr (std::is_same_v<Plain, optim::RMSpropParamState>) {
    visit("square_avg", state.square_avg());
    visit("momentum_buffer", state.momentum_buffer());
    visit("grad_avg", state.grad_avg());
  } else if constexpr (std::is_same_v<Plain, optim::AdagradParamState>) {
    visit("sum", state.sum());
  } else {
    visit("exp_avg", state.exp_avg());
    visit("exp_avg_sq", state.exp_avg_sq());
    visit("max_exp_avg_sq", state.max_exp_avg_sq());
  }
}

template <class Optimizer, class Options, class State>
class LibTorchAlgorithm final : public Algorithm {
  static constexpr bool kCountsSteps = !std::is_same_v<Optimizer, optim::SGD>;

 public:
  LibTorchAlgorithm(std::string_view title, const UpdateRule& update) : Algorithm(title, update) {
    const State blank;
    for_each_tensor(blank, [&](const char* quantity, const at::Tensor& /*none*/) {
      quantities.emplace_back(quantity);
    });
  }

  [[nodiscard]] bool has_type(const std::type_info& type) const override {
    return type == typeid(Optimizer) || type == typeid(Options);
  }

  [[nodiscard]] std::unique_ptr<optim::OptimizerOptions> default_options() const override {
    return std::make_unique<Options>(/*lr=*/0);
  }

  void validate(const optim::OptimizerOptions& defaults) const override {
    const Optimizer unsharded(std::vector<optim::OptimizerParamGroup>(),
                              dynamic_cast<const Options&>(defaults));
  }

  [[nodiscard]] Hyperparameters settings_of(const optim::OptimizerOptions& options) const override {
    Hyperparameters settings;
    for_each_setting(dynamic_cast<const Options&>(options),
                     [&](const char* name, double value) { settings[name] = value; });
    return settings;
  }

  void apply(const Hyperparameters& settings, optim::OptimizerOptions& options) const override {
    for_each_setting(dynamic_cast<Options&>(options), [&]<class T>(const char* name, T& value) {
      value = static_cast<T>(settings.at(name));
    });
  }

  [[nodiscard]] bool is_complete(const Moments& moments) const override {
    // Options only add to the state that the default options need.
    const Hyperparameters defaults = settings_of(*default_options());
    for (const auto& [quantity, start] : rule.initial_state(defaults, defaults)) {
      if (!moments.tensors.contains(quantity)) return false;
    }
    return moments.step.has_value() == rule.counts_steps;
  }

  [[nodiscard]] Moments moments_of(const optim::OptimizerParamState& any) const override {
    const auto& state = dynamic_cast<const State&>(any);
    Moments moments;
    if constexpr (kCountsSteps) moments.step = state.step();
    for_each_tensor(state, [&](const char* name, const at::Tensor& tensor) {
      if (tensor.defined()) moments.tensors[name] = tensor;
    });
    return moments;
  }

  [[nodiscard]] std::unique_ptr<optim::OptimizerParamState> state_of(
      const Moments& moments) const override {
    auto state = std::make_unique<State>();
    if constexpr (kCountsSteps) state->step(moments.step.value());
    for_each_tensor(*state, [&](const char* name, at::Tensor& tensor) {
      if (moments.tensors.contains(name)) tensor = moments.tensors.at(name);
    });
    return state;
  }

  void admit(optim::Optimizer& optimizer, const at::Tensor& parameter) const override {
    // The others make their state in the first step.
    if constexpr (std::is_same_v<Optimizer, optim::Adagrad>) {
      if (optimizer.state().count(parameter.unsafeGetTensorImpl()) > 0) return;
      const auto& defaults = dynamic_cast<const Options&>(optimizer.defaults());
      const at::Tensor sum =
          at::full_like(parameter.detach(), defaults.initial_accumulator_value());
      optimizer.state()[parameter.unsafeGetTensorImpl()] = state_of({0, {{"sum", sum}}});
    }
  }
};

template <class Predicate>
const Algorithm* find_algorithm(const Predicate& is_wanted) {
  static const LibTorchAlgorithm<optim::SGD, optim::SGDOptions, optim::SGDParamState> sgd("SGD",
                                                                                          sgd_rule);
  static const LibTorchAlgorithm<optim::Adam, optim::AdamOptions, optim::AdamParamState> adam(
      "Adam", adam_rule);
  static const LibTorchAlgorithm<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState> adamw(
      "AdamW", adamw_rule);
  static const LibTorchAlgorithm<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>
      rmsprop("RMSprop", rmsprop_rule);
  static const LibTorchAlgorithm<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>
      adagrad("Adagrad", adagrad_rule);
  for (const Algorithm* known :
       std::array<const Algorithm*, 5>{&sgd, &adam, &adamw, &rmsprop, &adagrad}) {
    if (is_wanted(*known)) return known;
  }
  return nullptr;
}

}  // namespace

const Algorithm* Algorithm::of(const std::type_info& type) {
  return find_algorithm([&](const Algorithm& known) { return known.has_type(type); });
}

const Algorithm* Algorithm::named(std::string_view name) {
  return find_algorithm([&](const Algorithm& known) { return known.name == name; });
}

}  // namespace lockstep::detail
