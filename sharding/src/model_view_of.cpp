// Reads the kinds of model that `DataParallel` takes. It is apart for the weight of its headers.

#include <unordered_set>

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include "sharding/src/model_view.h"

namespace lockstep::detail {
namespace {

class Collector {
 public:
  void add_parameter(std::string name, const at::Tensor& tensor) {
    add(replica.parameters, std::move(name), tensor);
  }
  void add_buffer(std::string name, const at::Tensor& tensor) {
    add(replica.buffers, std::move(name), tensor);
  }

  ModelView replica;

 private:
  void add(std::vector<NamedTensor>& list, std::string name, const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    const bool is_new = seen_.insert(tensor.unsafeGetTensorImpl()).second;
    (is_new ? list : replica.aliases).push_back({std::move(name), tensor});
  }

  std::unordered_set<const c10::TensorImpl*> seen_;
};

}  // namespace

ModelView ModelView::of(const torch::nn::Module& model) {
  Collector found;
  for (const auto& item : model.named_parameters()) found.add_parameter(item.key(), item.value());
  for (const auto& item : model.named_buffers()) found.add_buffer(item.key(), item.value());
  found.replica.read_again = [weak = model.weak_from_this()] {
    const auto alive = weak.lock();
    return alive ? std::optional(of(*alive)) : std::nullopt;
  };
  return found.replica;
}

ModelView ModelView::of(const torch::jit::Module& model) {
  Collector found;
  for (const auto& item : model.named_parameters()) found.add_parameter(item.name, item.value);
  for (const auto& item : model.named_buffers()) found.add_buffer(item.name, item.value);
  found.replica.read_again = [model] { return of(model); };
  return found.replica;
}

ModelView ModelView::of(const std::vector<at::Tensor>& parameters) {
  Collector found;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    found.add_parameter(std::to_string(i), parameters[i]);
  }
  return found.replica;
}

}  // namespace lockstep::detail
