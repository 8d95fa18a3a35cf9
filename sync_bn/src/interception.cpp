#include "sync_bn/src/interception.h"

#include <list>
#include <mutex>
#include <unordered_map>

#include <ATen/ops/batch_norm_native.h>
#include <torch/library.h>

#include "sync_bn/src/normalize.h"

namespace lockstep::detail {
namespace {

struct Entry {
  /// It keeps the key's address from going to another tensor.
  WeakTensor key;
  /// Null for a tensor that is known to be of no synchronised layer.
  std::shared_ptr<NormLayer> layer{};
  std::function<bool()> is_training{};
};

struct WatchedModel {
  const void* address;
  LayerFinder find;
  std::weak_ptr<CheckedGroup> group;
  CallSite site;
  /// The same on every rank.
  int serial;
};

struct Registry {
  std::once_flag installed;
  std::mutex mutex;
  std::unordered_map<const c10::TensorImpl*, Entry> entries;
  /// Newest first.
  std::list<WatchedModel> models;
};

Registry& registry() {
  // Never destroyed: at exit, that would come after LibTorch and MPI have gone.
  static auto* const instance = new Registry;
  return *instance;
}

void forget_what_is_gone() {
  std::erase_if(registry().entries, [](const auto& item) {
    const Entry& entry = item.second;
    return entry.layer ? entry.layer->is_orphan() : !entry.key.lock().defined();
  });
}

/// For a key that has not been seen: it has replaced a layer's, or is of a new layer, or of none.
Entry identify(const at::Tensor& key) {
  forget_what_is_gone();
  for (auto& [address, entry] : registry().entries) {
    if (!entry.layer) continue;
    entry.layer->refresh();
    if (entry.layer->key().is_same(key))
      return {WeakTensor(key), std::exchange(entry.layer, nullptr), entry.is_training};
  }
  std::list<WatchedModel>& models = registry().models;
  for (auto model = models.begin(); model != models.end();) {
    const std::shared_ptr<CheckedGroup> group = model->group.lock();
    const auto layers = group ? model->find() : std::nullopt;
    for (const FoundLayer& found : layers.value_or(std::vector<FoundLayer>())) {
      if (found.rebind || !found.tensors.key().is_same(key)) continue;
      // It has no serial number of its own, but has the same name on every rank.
      constexpr std::uint32_t kByName = 1U << 30;
      const std::uint32_t id =
          kByName | hash_combine(model->serial, std::hash<std::string>{}(found.name)) % kByName;
      return {WeakTensor(key),
              NormLayer::create(*group, id, labelled(model->site, found.name), found.channels,
                                found.tensors, found.read),
              found.is_training};
    }
    model = layers ? std::next(model) : models.erase(model);
  }
  return {WeakTensor(key)};
}

std::shared_ptr<NormLayer> training_layer_of(const at::Tensor& key) {
  if (!key.defined()) return nullptr;
  const std::scoped_lock lock(registry().mutex);
  auto& entries = registry().entries;
  auto found = entries.find(key.unsafeGetTensorImpl());
  if (found == entries.end()) {
    // A computed tensor, such as instance norm passes here, is no layer's own.
    if (!key.is_leaf()) return nullptr;
    Entry entry = identify(key);
    found = entries.emplace(key.unsafeGetTensorImpl(), std::move(entry)).first;
  }
  const Entry& entry = found->second;
  return entry.layer && entry.is_training() ? entry.layer : nullptr;
}

at::Tensor batch_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                      const std::optional<at::Tensor>& bias,
                      const std::optional<at::Tensor>& running_mean,
                      const std::optional<at::Tensor>& running_var, bool training, double momentum,
                      double eps, bool cudnn_enabled) {
  if (training) {
    const at::Tensor scale = weight.value_or(at::Tensor());
    const at::Tensor& key = running_mean && running_mean->defined() ? *running_mean : scale;
    const std::shared_ptr<NormLayer> layer = training_layer_of(key);
    // A group of one keeps LibTorch's own path, and cuDNN with it.
    if (layer && layer->group().size() > 1) {
      return normalize(layer, input, scale, bias.value_or(at::Tensor()), {momentum, eps});
    }
  }
  return at::native::batch_norm(input, weight, bias, running_mean, running_var, training, momentum,
                                eps, cudnn_enabled);
}

void install_kernel() {
  using enum c10::DispatchKey;
  // The autograd keys are where a call normally arrives; in inference mode it skips them.
  for (const c10::DispatchKey key : {AutogradCPU, AutogradCUDA, CPU, CUDA}) {
    // Never destroyed, since that would remove the kernel.
    (new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__))
        ->impl("batch_norm", TORCH_FN(batch_norm));
  }
}

}  // namespace

void intercept(const at::Tensor& key, std::shared_ptr<NormLayer> layer,
               std::function<bool()> is_training) {
  std::call_once(registry().installed, install_kernel);
  const std::scoped_lock lock(registry().mutex);
  forget_what_is_gone();
  registry().entries[key.unsafeGetTensorImpl()] = {WeakTensor(key), std::move(layer),
                                                   std::move(is_training)};
}

void stop_intercepting(const at::Tensor& key) {
  const std::scoped_lock lock(registry().mutex);
  registry().entries[key.unsafeGetTensorImpl()] = {WeakTensor(key)};
}

void watch_for_layers(const void* model, LayerFinder find, CheckedGroup& group, CallSite site) {
  stop_watching(model);
  std::call_once(registry().installed, install_kernel);
  const std::scoped_lock lock(registry().mutex);
  registry().models.push_front(
      {model, std::move(find), group.weak_from_this(), std::move(site), group.next_serial()});
}

void stop_watching(const void* model) {
  const std::scoped_lock lock(registry().mutex);
  registry().models.remove_if([&](const WatchedModel& each) { return each.address == model; });
}

}  // namespace lockstep::detail
