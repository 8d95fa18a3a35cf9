#include "sync_bn/src/discovery.h"

#include <optional>
#include <unordered_set>

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/instancenorm.h>

#include <lockstep/sync_batch_norm.h>

namespace lockstep::detail {

struct ModuleAccess {
  static void rebind(SyncBatchNormImpl& module, std::shared_ptr<NormLayer> layer) {
    if (layer) module.group_ = GroupAccess::wrap(layer->group().shared_from_this());
    module.layer_ = std::move(layer);
  }
};

namespace {

namespace nn = torch::nn;

template <class... Kinds>
bool is_one_of(const nn::Module& module) {
  return (... || (dynamic_cast<const Kinds*>(&module) != nullptr));
}

/// `lookup` gives a layer's tensor by name, or an undefined one.
template <class Lookup>
FoundLayer describe_layer(std::string name, Lookup lookup, std::function<bool()> is_training) {
  NormTensors tensors{lookup("weight"), lookup("running_mean"), lookup("running_var"),
                      lookup("num_batches_tracked")};
  const std::int64_t channels = tensors.key().defined() ? tensors.key().numel() : 0;
  return {std::move(name), std::move(tensors), channels, std::move(is_training)};
}

std::optional<FoundLayer> as_layer(std::string name, nn::Module& module) {
  const auto parameters = module.named_parameters(/*recurse=*/false);
  const auto buffers = module.named_buffers(/*recurse=*/false);
  // A user's own layer need not derive from LibTorch's, but has their buffers.
  const bool looks_like_one =
      buffers.contains("running_mean") && buffers.contains("num_batches_tracked") &&
      !is_one_of<nn::InstanceNorm1dImpl, nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl>(module);
  if (!looks_like_one &&
      !is_one_of<nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl, SyncBatchNormImpl>(
          module)) {
    return std::nullopt;
  }
  const auto lookup = [&](const char* key) {
    return parameters.contains(key) ? parameters[key]
           : buffers.contains(key)  ? buffers[key]
                                    : at::Tensor();
  };
  // A module on the stack has no weak pointer; it is then taken to be training whenever it says so
  // to `aten::batch_norm`.
  FoundLayer layer = describe_layer(std::move(name), lookup, [weak = module.weak_from_this()] {
    const auto alive = weak.lock();
    return !alive || alive->is_training();
  });
  if (auto* own = dynamic_cast<SyncBatchNormImpl*>(&module)) {
    layer.channels = own->options.num_features();
    layer.rebind = [own](std::shared_ptr<NormLayer> bound) {
      ModuleAccess::rebind(*own, std::move(bound));
    };
  }
  return layer;
}

std::optional<FoundLayer> as_layer(std::string name, const torch::jit::Module& module) {
  const std::string type = module.type()->name()->name();
  const bool looks_like_one = module.hasattr("running_mean") &&
                              module.hasattr("num_batches_tracked") &&
                              type.find("InstanceNorm") == std::string::npos;
  if (!looks_like_one && !type.starts_with("BatchNorm")) return std::nullopt;
  const auto lookup = [&](const char* key) {
    const c10::IValue value = module.attr(key, c10::IValue());
    return value.isTensor() ? value.toTensor() : at::Tensor();
  };
  const c10::weak_intrusive_ptr<c10::ivalue::Object> weak(module._ivalue());
  return describe_layer(std::move(name), lookup, [weak] {
    const auto alive = weak.lock();
    return !alive || torch::jit::Module(alive).is_training();
  });
}

}  // namespace

std::vector<FoundLayer> find_layers(nn::Module& model) {
  std::vector<FoundLayer> layers;
  std::unordered_set<const nn::Module*> seen;
  if (auto layer = as_layer("", model)) layers.push_back(std::move(*layer));
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    if (!seen.insert(item.value().get()).second) continue;
    if (auto layer = as_layer(item.key(), *item.value())) layers.push_back(std::move(*layer));
  }
  return layers;
}

std::vector<FoundLayer> find_layers(torch::jit::Module& model) {
  std::vector<FoundLayer> layers;
  std::unordered_set<const c10::ivalue::Object*> seen;
  for (const auto& item : model.named_modules()) {
    if (!seen.insert(item.value._ivalue().get()).second) continue;
    if (auto layer = as_layer(item.name, item.value)) layers.push_back(std::move(*layer));
  }
  return layers;
}

void keep_unoptimised(const torch::jit::Module& model) {
  // With the optimiser off, the plan below would not be kept.
  const torch::jit::GraphOptimizerEnabledGuard optimiser(true);
  for (const torch::jit::Module& module : model.modules()) {
    for (const torch::jit::Method& method : module.get_methods()) {
      if (auto* function = torch::jit::tryToGraphFunction(method.function())) {
        // One executor, with and without autocast, whose plan is settled without profiling.
        function->_set_ignore_amp(true);
        torch::jit::GraphExecutor& executor = function->get_executor();
        executor = torch::jit::GraphExecutor(function->optimized_graph(), function->name());
        torch::jit::Stack no_inputs;
        executor.getPlanFor(no_inputs, /*remaining_bailout_depth=*/0);
      }
    }
  }
}

}  // namespace lockstep::detail
