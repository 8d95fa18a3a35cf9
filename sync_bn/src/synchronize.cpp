#include "sync_bn/src/synchronize.h"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <lockstep/synchronize_batch_norm.h>

#include "comm/internal/consensus.h"
#include "sharding/src/model/torchscript.h"
#include "sync_bn/src/discovery.h"
#include "sync_bn/src/interception.h"

namespace lockstep {
namespace {

using namespace detail;

void require_same_layers(CheckedGroup& group, CollectiveCall call,
                         const std::vector<FoundLayer>& layers) {
  const auto config_lines = c10::fmap(layers, [](const FoundLayer& layer) {
    return fmt::format("the batch norm '{}' of {} channels", layer.name, layer.channels);
  });
  require_same(group, std::move(call), config_lines, "Build the same model on every rank.");
}

void desynchronize(const std::vector<FoundLayer>& layers) {
  for (const FoundLayer& layer : layers) {
    layer.rebind ? layer.rebind(nullptr) : stop_intercepting(layer.tensors.key());
  }
}

}  // namespace

std::vector<std::string> detail::synchronize_layers(const std::vector<FoundLayer>& layers,
                                                    const Group& ranks, CallSite site,
                                                    std::string problem) {
  CheckedGroup& group = CheckedGroup::of(ranks);
  CollectiveCall call{
      .operation = "synchronize_batch_norm", .site = std::move(site), .error = std::move(problem)};
  for (const FoundLayer& layer : layers) {
    if (layer.rebind || layer.tensors.key().defined()) continue;
    call.set_error(
        fmt::format("'{}' has neither parameters nor running statistics, so it cannot be "
                    "recognised when it runs. Make it a lockstep::SyncBatchNorm.",
                    layer.name));
  }
  require_same_layers(group, call, layers);

  std::vector<std::string> names;
  for (const FoundLayer& found : layers) {
    auto layer = NormLayer::create(group, group.next_serial(), labelled(call.site, found.name),
                                   found.channels, found.tensors, found.read);
    if (found.rebind) {
      found.rebind(std::move(layer));
    } else {
      intercept(found.tensors.key(), std::move(layer), found.is_training);
    }
    names.push_back(found.name);
  }
  return names;
}

void detail::average_layers(const std::vector<FoundLayer>& layers, const Group& ranks,
                            CallSite site) {
  const c10::NoGradGuard no_grad;
  CheckedGroup& group = CheckedGroup::of(ranks);
  const CollectiveCall call{.operation = "average_running_statistics", .site = std::move(site)};
  require_same_layers(group, call, layers);
  for (const FoundLayer& layer : layers) {
    const auto& [weight, mean, variance, tracked] = layer.tensors;
    if (!mean.defined()) continue;
    const at::Tensor own = at::cat({mean, variance}).to(at::kDouble);
    const at::Tensor one = at::ones({1}, own.options());
    const at::Tensor sums = at::cat({own, one}).mul_(tracked.defined() ? tracked : one);
    all_reduce(group, call.with_op(Reduce::sum), sums);

    // Where no rank has seen a batch, the initial values stand.
    const at::Tensor batches = sums[-1];
    const auto halves = at::where(batches.gt(0), sums.slice(0, 0, -1).div(batches), own).chunk(2);
    mean.copy_(halves[0]);
    variance.copy_(halves[1]);
    if (tracked.defined()) all_reduce(group, call.with_op(Reduce::max), tracked);
  }
}

std::vector<std::string> synchronize_batch_norm(torch::nn::Module& model, const Group& group,
                                                CallSite site) {
  std::vector<std::string> names =
      synchronize_layers(find_layers(ModuleView::of(model)), group, site);
  if (group.size() > 1)
    watch_for_layers(&model, layer_finder_of(*ModuleView::of(model)), CheckedGroup::of(group),
                     std::move(site));
  return names;
}

std::vector<std::string> synchronize_batch_norm(torch::jit::Module& model, const Group& group,
                                                CallSite site) {
  if (group.size() > 1) keep_unoptimised(model);
  std::vector<FoundLayer> layers = find_layers(ModuleView::of(model));
  std::string frozen;
  for (const FixedMode& fixed : find_fixed_modes(model)) {
    const auto layer = std::ranges::find(layers, fixed.module, &FoundLayer::name);
    if (fixed.is_dropout || layer == layers.end()) continue;
    if (fixed.is_training) {
      // The module's flag says nothing of what its code does.
      layer->is_training = [] { return true; };
    } else if (fixed.is_traced) {
      frozen = layer->name;
      layers.erase(layer);
    }
  }
  // Some frozen layers among others are a choice.
  std::string problem;
  if (layers.empty() && !frozen.empty()) {
    problem = fmt::format(
        "expected batch norm that can train, got '{}' and all others traced in evaluation mode, "
        "which a trace keeps for good. Call model.train() before torch.jit.trace, or export with "
        "torch.jit.script.",
        frozen);
  }
  return synchronize_layers(layers, group, std::move(site), std::move(problem));
}

void desynchronize_batch_norm(torch::nn::Module& model) {
  stop_watching(&model);
  desynchronize(find_layers(ModuleView::of(model)));
}

void desynchronize_batch_norm(torch::jit::Module& model) {
  desynchronize(find_layers(ModuleView::of(model)));
}

void average_running_statistics(torch::nn::Module& model, const Group& group, CallSite site) {
  average_layers(find_layers(ModuleView::of(model)), group, std::move(site));
}

void average_running_statistics(torch::jit::Module& model, const Group& group, CallSite site) {
  average_layers(find_layers(ModuleView::of(model)), group, std::move(site));
}

}  // namespace lockstep
