#include "python/src/optimizers.h"

#include <lockstep/sharded_optimizer.h>

#include "python/src/bindings.h"

namespace lockstep::python {
namespace {

namespace optim = torch::optim;
using detail::Algorithm;
using detail::Hyperparameters;
using detail::Moments;

using Groups = std::vector<std::pair<std::vector<at::Tensor>, Hyperparameters>>;
/// A parameter, its count of steps, and its tensors.
using State =
    std::tuple<at::Tensor, std::optional<std::int64_t>, std::map<std::string, at::Tensor>>;

std::unique_ptr<optim::OptimizerOptions> options_of(const Algorithm& algorithm,
                                                    const Hyperparameters& settings) {
  auto options = algorithm.default_options();
  algorithm.apply(settings, *options);
  return options;
}

std::vector<optim::OptimizerParamGroup> convert_groups(const Algorithm& algorithm,
                                                       const Groups& groups) {
  std::vector<optim::OptimizerParamGroup> converted;
  for (const auto& [parameters, settings] : groups)
    converted.emplace_back(parameters, options_of(algorithm, settings));
  return converted;
}

OptimizerHandle make_sharded(DataParallel& parallel, const std::string& name, const Groups& groups,
                             const Hyperparameters& defaults, bool whole_gradients, CallSite site) {
  const Algorithm& algorithm = *Algorithm::named(name);
  return {.algorithm = &algorithm,
          .optimizer = std::make_unique<ShardedOptimizer>(
              parallel, convert_groups(algorithm, groups), *options_of(algorithm, defaults),
              ShardedOptimizerOptions{whole_gradients}, std::move(site))};
}

OptimizerHandle make_external(const std::string& name) {
  OptimizerHandle handle{.algorithm = Algorithm::named(name)};
  if (handle.algorithm == nullptr) {
    handle.opaque = std::make_unique<Algorithm>(name);
    handle.algorithm = handle.opaque.get();
  }
  handle.optimizer = std::make_unique<detail::ExternalOptimizer>(*handle.algorithm);
  return handle;
}

/// The core keeps the state of such a one, and Python that of any other.
bool is_sharded(const OptimizerHandle& handle) {
  return dynamic_cast<const ShardedOptimizer*>(handle.optimizer.get()) != nullptr;
}

void assign(const OptimizerHandle& handle, const Groups& groups, const std::vector<State>& states) {
  handle.optimizer->param_groups() = convert_groups(*handle.algorithm, groups);
  if (is_sharded(handle)) return;
  handle.optimizer->state().clear();
  for (const auto& [parameter, step, tensors] : states)
    handle.optimizer->state()[parameter.unsafeGetTensorImpl()] =
        handle.algorithm->state_of({step, tensors});
}

std::pair<Groups, std::vector<State>> contents_of(const OptimizerHandle& handle) {
  std::pair<Groups, std::vector<State>> contents;
  const auto& states = handle.optimizer->state();
  for (const optim::OptimizerParamGroup& group : handle.optimizer->param_groups()) {
    contents.first.emplace_back(group.params(), handle.algorithm->settings_of(group.options()));
    for (const at::Tensor& parameter : group.params()) {
      const auto state = states.find(parameter.unsafeGetTensorImpl());
      if (state == states.end() || is_sharded(handle)) continue;
      auto [step, tensors] = handle.algorithm->moments_of(*state->second);
      contents.second.emplace_back(parameter, step, std::move(tensors));
    }
  }
  return contents;
}

}  // namespace

void bind_optimizers(py::module_& module) {
  bind_class<OptimizerHandle>(module, "Optimizer")
      .def_static("sharded", make_sharded, WithoutGil())
      .def_static("external", make_external)
      .def("quantities", [](const OptimizerHandle& handle) { return handle.algorithm->quantities; })
      .def("assign", assign)
      .def("forget",
           [](const OptimizerHandle& handle, const at::Tensor& parameter) {
             handle.optimizer->state().erase(parameter.unsafeGetTensorImpl());
           })
      .def("contents", contents_of)
      .def("step", [](const OptimizerHandle& handle) { handle.optimizer->step(); }, WithoutGil());
}

}  // namespace lockstep::python
