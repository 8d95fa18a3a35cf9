#include "sync_bn/src/interception.h"

#include <mutex>
#include <unordered_map>

#include <ATen/ops/batch_norm_native.h>
#include <torch/library.h>

#include "sync_bn/src/normalize.h"

namespace lockstep::detail {
namespace {

struct Entry {
  /// Its weak reference to the key keeps the key's address from going to another tensor.
  std::shared_ptr<NormLayer> layer;
  std::function<bool()> is_training;
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<const c10::TensorImpl*, Entry> entries;
};

Registry& registry() {
  // Never destroyed: at exit, that would come after LibTorch and MPI have gone.
  static auto* const instance = new Registry;
  return *instance;
}

std::shared_ptr<NormLayer> training_layer_of(const at::Tensor& key) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().entries.find(key.unsafeGetTensorImpl());
  return found != registry().entries.end() && found->second.is_training() ? found->second.layer
                                                                          : nullptr;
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
      return normalize(layer, input, scale, bias.value_or(at::Tensor()), momentum, eps);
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
  static std::once_flag installed;
  std::call_once(installed, install_kernel);
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().entries,
                [](const auto& entry) { return entry.second.layer->is_orphan(); });
  registry().entries[key.unsafeGetTensorImpl()] = {std::move(layer), std::move(is_training)};
}

void stop_intercepting(const at::Tensor& key) {
  const std::scoped_lock lock(registry().mutex);
  registry().entries.erase(key.unsafeGetTensorImpl());
}

}  // namespace lockstep::detail
