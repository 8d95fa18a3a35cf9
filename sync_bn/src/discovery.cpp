#include "sync_bn/src/discovery.h"

#include <optional>
#include <unordered_set>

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
NormTensors tensors_by_name(Lookup lookup) {
  return {lookup("weight"), lookup("running_mean"), lookup("running_var"),
          lookup("num_batches_tracked")};
}

/// The members are what `forward` uses, and an assignment to one does not register it.
template <class Kind, class... Others>
NormTensors tensors_as(const nn::Module& module) {
  if (const auto* known = dynamic_cast<const Kind*>(&module))
    return {known->weight, known->running_mean, known->running_var, known->num_batches_tracked};
  if constexpr (sizeof...(Others) > 0) {
    return tensors_as<Others...>(module);
  } else {
    const auto parameters = module.named_parameters(/*recurse=*/false);
    const auto buffers = module.named_buffers(/*recurse=*/false);
    return tensors_by_name([&](const char* key) {
      return parameters.contains(key) ? parameters[key]
             : buffers.contains(key)  ? buffers[key]
                                      : at::Tensor();
    });
  }
}

NormTensors tensors_of(const nn::Module& module) {
  return tensors_as<nn::BatchNorm2dImpl, nn::BatchNorm1dImpl, nn::BatchNorm3dImpl,
                    SyncBatchNormImpl>(module);
}

NormTensors tensors_of(const torch::jit::Module& module) {
  return tensors_by_name([&](const char* key) {
    const c10::IValue value = module.attr(key, c10::IValue());
    return value.isTensor() ? value.toTensor() : at::Tensor();
  });
}

/// `lock` gives something that points to the module, or to nothing. A module on the stack has no
/// weak pointer; it is then taken to be training whenever it says so to `aten::batch_norm`.
template <class Module, class Lock>
FoundLayer describe_layer(std::string name, const Module& module, Lock lock) {
  NormTensors tensors = tensors_of(module);
  const std::int64_t channels = tensors.key().defined() ? tensors.key().numel() : 0;
  return {.name = std::move(name),
          .tensors = std::move(tensors),
          .channels = channels,
          .read =
              [lock] {
                const auto alive = lock();
                return alive ? std::optional(tensors_of(*alive)) : std::nullopt;
              },
          .is_training =
              [lock] {
                const auto alive = lock();
                return !alive || alive->is_training();
              }};
}

std::optional<FoundLayer> as_layer(std::string name, nn::Module& module) {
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
  FoundLayer layer = describe_layer(std::move(name), module,
                                    [weak = module.weak_from_this()] { return weak.lock(); });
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
  const c10::weak_intrusive_ptr<c10::ivalue::Object> weak(module._ivalue());
  return describe_layer(std::move(name), module, [weak] {
    const auto alive = weak.lock();
    return alive ? std::optional(torch::jit::Module(alive)) : std::nullopt;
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

LayerFinder layer_finder_of(nn::Module& model) {
  std::vector<std::pair<std::string, std::weak_ptr<nn::Module>>> roots;
  if (!model.weak_from_this().expired()) {
    roots.emplace_back("", model.weak_from_this());
  } else {
    for (const auto& child : model.named_children()) roots.emplace_back(child.key(), child.value());
  }
  return [roots] {
    std::optional<std::vector<FoundLayer>> layers;
    for (const auto& [path, weak] : roots) {
      const auto root = weak.lock();
      if (!root) continue;
      if (!layers) layers.emplace();
      for (FoundLayer& layer : find_layers(*root)) {
        layer.name = path + (path.empty() || layer.name.empty() ? "" : ".") + layer.name;
        layers->push_back(std::move(layer));
      }
    }
    return layers;
  };
}

}  // namespace lockstep::detail
