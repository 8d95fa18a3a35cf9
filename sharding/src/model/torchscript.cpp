#include "sharding/src/model/torchscript.h"

#include <optional>
#include <set>
#include <span>

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>

namespace lockstep::detail {
namespace {

namespace jit = torch::jit;

/// Unset if the operator has no such argument, or if it is computed.
std::optional<c10::IValue> constant_argument(const jit::Node& node, const char* name) {
  const auto index = node.schema().argumentIndexWithName(name);
  return index ? jit::toIValue(node.input(*index)) : std::nullopt;
}

/// Fills in all of a `FixedMode` but where it is.
std::optional<FixedMode> fixed_mode_of(const jit::Node& node) {
  if (!node.kind().is_aten() || node.maybeSchema() == nullptr) return std::nullopt;
  const auto is_zero = [&](const char* name) {
    const auto rate = constant_argument(node, name);
    return rate && rate->isDouble() && rate->toDouble() == 0;
  };
  if (const auto train = constant_argument(node, "train"); train && train->isBool()) {
    if (is_zero("p") || is_zero("dropout")) return std::nullopt;
    return FixedMode{{}, /*is_dropout=*/true, train->toBool()};
  }
  // Stochastic depth draws its mask with one of these.
  const bool draws_mask =
      std::ranges::count(
          std::array<std::string_view, 4>{"bernoulli", "bernoulli_", "rand", "rand_like"},
          node.kind().toUnqualString()) > 0;
  if (draws_mask || (constant_argument(node, "dropout_p") && !is_zero("dropout_p")))
    return FixedMode{{}, /*is_dropout=*/true, /*is_training=*/true};
  for (const char* flag : {"training", "use_input_stats"}) {
    const auto uses_batch = constant_argument(node, flag);
    if (!uses_batch || !node.schema().argumentIndexWithName("running_mean")) continue;
    // Without running statistics, a layer does the same in both modes.
    if (const auto mean = constant_argument(node, "running_mean"); mean && mean->isNone()) break;
    return FixedMode{{}, /*is_dropout=*/false, uses_batch->toBool()};
  }
  return std::nullopt;
}

void collect_fixed_modes(jit::Block& block, std::vector<FixedMode>& found) {
  for (jit::Node* node : block.nodes()) {
    // A scripted model may choose between two calls by its mode.
    if (node->kind() == c10::prim::If) continue;
    if (auto mode = fixed_mode_of(*node)) found.push_back(std::move(*mode));
    for (jit::Block* inner : node->blocks()) collect_fixed_modes(*inner, found);
  }
}

using Functions = std::set<const jit::Function*>;

/// Adds `function`, and the methods that it calls outside any branch.
void collect_callees(jit::Function& function, Functions& found) {
  auto* const code = jit::tryToGraphFunction(function);
  if (!found.insert(&function).second || code == nullptr) return;
  for (const jit::Node* node : code->graph()->nodes()) {
    if (node->kind() != c10::prim::CallMethod) continue;
    if (const auto type = node->input(0)->type()->cast<c10::ClassType>())
      collect_callees(type->getMethod(node->s(c10::attr::name)), found);
  }
}

}  // namespace

std::vector<FixedMode> find_fixed_modes(const jit::Module& model) {
  std::vector<Functions> reached;
  for (const jit::Method& method : model.get_methods())
    collect_callees(method.function(), reached.emplace_back());
  std::vector<FixedMode> found;
  for (const auto& [name, module] : model.named_modules()) {
    const bool is_traced =
        module.type()->name()->qualifiedName().starts_with("__torch__.torch.nn.modules.") ||
        module.hasattr("num_batches_tracked");
    for (const jit::Method& method : module.get_methods()) {
      const std::size_t first = found.size();
      if (auto* function = jit::tryToGraphFunction(method.function()))
        collect_fixed_modes(*function->graph()->block(), found);
      for (FixedMode& mode : std::span(found).subspan(first)) {
        mode.module = name;
        mode.is_traced = is_traced;
        mode.always_runs = std::ranges::all_of(
            reached, [&](const Functions& each) { return each.contains(&method.function()); });
      }
    }
  }
  return found;
}

void keep_unoptimised(const jit::Module& model) {
  // With the optimiser off, the plan below would not be kept.
  const jit::GraphOptimizerEnabledGuard optimiser(true);
  for (const jit::Module& module : model.modules()) {
    for (const jit::Method& method : module.get_methods()) {
      if (auto* function = jit::tryToGraphFunction(method.function())) {
        // One executor, with and without autocast, whose plan is settled without profiling.
        function->_set_ignore_amp(true);
        jit::GraphExecutor& executor = function->get_executor();
        executor = jit::GraphExecutor(function->optimized_graph(), function->name());
        jit::Stack no_inputs;
        executor.getPlanFor(no_inputs, /*remaining_bailout_depth=*/0);
      }
    }
  }
}

}  // namespace lockstep::detail
