#include "sync_bn/src/discovery.h"

#include <optional>
#include <unordered_set>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/instancenorm.h>

#include <lockstep/sync_batch_norm.h>

namespace lockstep::detail {

struct ModuleAccess {
  static void rebind(SyncBatchNormImpl& module, std::shared_ptr<NormLayer> layer) {
    if (layer) module.group_ = layer->group().handle();
    module.layer_ = std::move(layer);
  }
};

namespace {

namespace nn = torch::nn;

template <class... Kinds>
bool is_one_of(const ModuleView& module) {
  return (... || (dynamic_cast<const Kinds*>(module.native()) != nullptr));
}

/// The members are what `forward` uses, and an assignment to one does not register it.
template <class Kind, class... Others>
NormTensors tensors_as(const ModuleView& module) {
  if (const auto* known = dynamic_cast<const Kind*>(module.native()))
    return {known->weight, known->running_mean, known->running_var, known->num_batches_tracked};
  if constexpr (sizeof...(Others) > 0) {
    return tensors_as<Others...>(module);
  } else {
    const auto find = [&](const char* name) { return module.find(name).value_or(at::Tensor()); };
    return {find("weight"), find("running_mean"), find("running_var"), find("num_batches_tracked")};
  }
}

NormTensors tensors_of(const ModuleView& module) {
  return tensors_as<nn::BatchNorm2dImpl, nn::BatchNorm1dImpl, nn::BatchNorm3dImpl,
                    SyncBatchNormImpl>(module);
}

bool is_batch_norm(const ModuleView& module) {
  const std::string type = module.native() == nullptr ? module.type_name() : "";
  if (type.starts_with("BatchNorm") ||
      is_one_of<nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl, SyncBatchNormImpl>(
          module)) {
    return true;
  }
  // A user's own layer need not derive from LibTorch's, but has their buffers.
  return module.find("running_mean") && module.find("num_batches_tracked") &&
         type.find("InstanceNorm") == std::string::npos &&
         !is_one_of<nn::InstanceNorm1dImpl, nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl>(module);
}

FoundLayer describe_layer(std::string name, const ModuleView& module) {
  const NormTensors tensors = tensors_of(module);
  FoundLayer layer{.name = std::move(name),
                   .tensors = tensors,
                   .channels = tensors.key().defined() ? tensors.key().numel() : 0,
                   .read =
                       [lock = module.weak()] {
                         const auto alive = lock();
                         return alive ? std::optional(tensors_of(*alive)) : std::nullopt;
                       },
                   // A module on the stack is taken to be training if it says so to `batch_norm`.
                   .is_training =
                       [lock = module.weak()] {
                         const auto alive = lock();
                         return !alive || alive->is_training();
                       }};
  if (auto* own = dynamic_cast<SyncBatchNormImpl*>(module.native())) {
    layer.channels = own->options.num_features();
    layer.rebind = [own](std::shared_ptr<NormLayer> bound) {
      ModuleAccess::rebind(*own, std::move(bound));
    };
  }
  return layer;
}

}  // namespace

std::vector<FoundLayer> find_layers(const ModuleView::Ptr& model, const std::string& root_path) {
  std::vector<FoundLayer> layers;
  std::unordered_set<const void*> seen;
  const auto add = [&](const std::string& path, const ModuleView::Ptr& module) {
    if (seen.insert(module->identity()).second && is_batch_norm(*module))
      layers.push_back(describe_layer(path, *module));
  };
  walk(model, add, root_path);
  return layers;
}

LayerFinder layer_finder_of(const ModuleView& model) {
  std::vector<std::pair<std::string, std::function<ModuleView::Ptr()>>> roots;
  if (model.weak()()) {
    roots.emplace_back("", model.weak());
  } else {
    for (const auto& [name, child] : model.children()) roots.emplace_back(name, child->weak());
  }
  return [roots] {
    std::optional<std::vector<FoundLayer>> layers;
    for (const auto& [path, lock] : roots) {
      const ModuleView::Ptr root = lock();
      if (!root) continue;
      if (!layers) layers.emplace();
      std::ranges::move(find_layers(root, path), std::back_inserter(*layers));
    }
    return layers;
  };
}

}  // namespace lockstep::detail
