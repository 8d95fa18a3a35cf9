// What the core has of a Python optimizer: a `ShardedOptimizer` that does its work, or an
// `ExternalOptimizer` with a copy of its options and state for a checkpoint. Python's parameter
// groups are the ones that count.

#include <lockstep/sharded_optimizer.h>

#include "python/src/bindings.h"
#include "sharding/src/optimizer/algorithm.h"

namespace lockstep::python {
namespace {

namespace optim = torch::optim;
using detail::Algorithm;
using detail::ExternalOptimizer;
using detail::Hyperparameters;
using optim::Optimizer;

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

std::unique_ptr<Optimizer> make_sharded(DataParallel& parallel, const std::string& name,
                                        const Groups& groups, const Hyperparameters& defaults,
                                        bool whole_gradients, CallSite site) {
  const Algorithm& algorithm = *Algorithm::named(name);
  return std::make_unique<ShardedOptimizer>(
      parallel, convert_groups(algorithm, groups), *options_of(algorithm, defaults),
      ShardedOptimizerOptions{whole_gradients}, std::move(site));
}

std::unique_ptr<Optimizer> make_external(const std::string& name) {
  // Never destroyed, since Python may free an optimizer at any time. The GIL guards it.
  static auto& unknown = *new std::map<std::string, Algorithm>;
  const Algorithm* const known = Algorithm::named(name);
  return std::make_unique<ExternalOptimizer>(
      known != nullptr ? *known : unknown.try_emplace(name, name).first->second);
}

const Algorithm& algorithm_of(const Optimizer& optimizer) {
  if (const auto* external = dynamic_cast<const ExternalOptimizer*>(&optimizer))
    return external->algorithm;
  const optim::OptimizerOptions& defaults = optimizer.defaults();
  return *Algorithm::of(typeid(defaults));
}

/// The core keeps the state of a sharded optimizer, and Python that of any other.
bool is_sharded(const Optimizer& optimizer) {
  return dynamic_cast<const ShardedOptimizer*>(&optimizer) != nullptr;
}

void assign(Optimizer& optimizer, const Groups& groups, const std::vector<State>& states) {
  const Algorithm& algorithm = algorithm_of(optimizer);
  optimizer.param_groups() = convert_groups(algorithm, groups);
  if (is_sharded(optimizer)) return;
  optimizer.state().clear();
  for (const auto& [parameter, step, tensors] : states)
    optimizer.state()[parameter.unsafeGetTensorImpl()] = algorithm.state_of({step, tensors});
}

std::pair<Groups, std::vector<State>> contents_of(const Optimizer& optimizer) {
  const Algorithm& algorithm = algorithm_of(optimizer);
  std::pair<Groups, std::vector<State>> contents;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    contents.first.emplace_back(group.params(), algorithm.settings_of(group.options()));
    for (const at::Tensor& parameter : group.params()) {
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (state == optimizer.state().end() || is_sharded(optimizer)) continue;
      auto [step, tensors] = algorithm.moments_of(*state->second);
      contents.second.emplace_back(parameter, step, std::move(tensors));
    }
  }
  return contents;
}

}  // namespace

void bind_optimizers(py::module_& module) {
  bind_class<Optimizer>(module, "Optimizer")
      .def_static("sharded", make_sharded, WithoutGil())
      .def_static("external", make_external)
      .def("quantities", [](const Optimizer& own) { return algorithm_of(own).quantities; })
      .def("assign", assign)
      .def("forget",
           [](Optimizer& optimizer, const at::Tensor& parameter) {
             optimizer.state().erase(parameter.unsafeGetTensorImpl());
           })
      .def("contents", contents_of)
      .def("step", [](Optimizer& optimizer) { optimizer.step(); }, WithoutGil());
}

}  // namespace lockstep::python
