#include "sharding/src/model/module_view.h"

#include <algorithm>

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

namespace lockstep::detail {
namespace {

class NativeView final : public ModuleView {
 public:
  explicit NativeView(const torch::nn::Module& module)
      : module_(const_cast<torch::nn::Module&>(module)), owner_(module.weak_from_this().lock()) {}

  const void* identity() const override { return &module_; }
  std::string type_name() const override { return module_.name(); }
  std::vector<NamedTensor> parameters() const override {
    return list(module_.named_parameters(false));
  }
  std::vector<NamedTensor> buffers() const override { return list(module_.named_buffers(false)); }
  std::vector<std::pair<std::string, Ptr>> children() const override {
    std::vector<std::pair<std::string, Ptr>> found;
    for (const auto& child : module_.named_children())
      found.emplace_back(child.key(), of(*child.value()));
    return found;
  }
  bool is_training() const override { return module_.is_training(); }
  void set_training(bool on) const override { module_.train(on); }
  std::function<Ptr()> weak() const override {
    return [module = module_.weak_from_this()] {
      const auto alive = module.lock();
      return alive ? of(*alive) : nullptr;
    };
  }
  torch::nn::Module* native() const override { return &module_; }

 private:
  static std::vector<NamedTensor> list(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
    std::vector<NamedTensor> found;
    for (const auto& item : tensors) found.push_back({item.key(), item.value()});
    return found;
  }

  torch::nn::Module& module_;
  std::shared_ptr<const torch::nn::Module> owner_;
};

class ScriptView final : public ModuleView {
 public:
  explicit ScriptView(const torch::jit::Module& module) : module_(module) {}

  const void* identity() const override { return module_._ivalue().get(); }
  std::string type_name() const override { return module_.type()->name()->name(); }
  std::vector<NamedTensor> parameters() const override {
    return list(module_.named_parameters(false));
  }
  std::vector<NamedTensor> buffers() const override { return list(module_.named_buffers(false)); }
  std::optional<at::Tensor> find(const std::string& name) const override {
    if (!module_.hasattr(name)) return std::nullopt;
    const c10::IValue value = module_.attr(name);
    return value.isTensor() ? value.toTensor() : at::Tensor();
  }
  std::vector<std::pair<std::string, Ptr>> children() const override {
    std::vector<std::pair<std::string, Ptr>> found;
    for (const auto& [name, child] : module_.named_children()) found.emplace_back(name, of(child));
    return found;
  }
  bool is_training() const override { return module_.is_training(); }
  void set_training(bool on) const override {
    // A frozen module has no mode.
    if (module_.hasattr("training")) torch::jit::Module(module_).setattr("training", on);
  }
  std::function<Ptr()> weak() const override {
    return [object = c10::weak_intrusive_ptr<c10::ivalue::Object>(module_._ivalue())] {
      const auto alive = object.lock();
      return alive ? of(torch::jit::Module(alive)) : nullptr;
    };
  }

 private:
  static std::vector<NamedTensor> list(const auto& tensors) {
    std::vector<NamedTensor> found;
    for (const auto& [name, tensor] : tensors) found.push_back({name, tensor});
    return found;
  }

  torch::jit::Module module_;
};

}  // namespace

std::optional<at::Tensor> ModuleView::find(const std::string& name) const {
  for (const std::vector<NamedTensor>& list : {parameters(), buffers()}) {
    const auto found = std::ranges::find(list, name, &NamedTensor::name);
    if (found != list.end()) return found->tensor;
  }
  return std::nullopt;
}

ModuleView::Ptr ModuleView::of(const torch::nn::Module& module) {
  return std::make_shared<NativeView>(module);
}

ModuleView::Ptr ModuleView::of(const torch::jit::Module& module) {
  return std::make_shared<ScriptView>(module);
}

}  // namespace lockstep::detail
