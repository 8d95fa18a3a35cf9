#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torch::nn {
class Module;
}
namespace torch::jit {
struct Module;
}

namespace lockstep::detail {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// One module of a model, whether that is of `torch::nn` or of TorchScript.
class ModuleView {
 public:
  using Ptr = std::shared_ptr<const ModuleView>;

  /// The first must outlive its view, unless a `shared_ptr` owns it.
  static Ptr of(const torch::nn::Module& module);
  static Ptr of(const torch::jit::Module& module);

  virtual ~ModuleView() = default;

  /// The same for all views of one module.
  [[nodiscard]] virtual const void* identity() const = 0;
  [[nodiscard]] virtual std::string type_name() const = 0;
  /// Its own, without those of its children.
  [[nodiscard]] virtual std::vector<NamedTensor> parameters() const = 0;
  [[nodiscard]] virtual std::vector<NamedTensor> buffers() const = 0;
  /// Unset if it has nothing of that name, and undefined if that is no tensor.
  [[nodiscard]] virtual std::optional<at::Tensor> find(const std::string& name) const;
  [[nodiscard]] virtual std::vector<std::pair<std::string, Ptr>> children() const = 0;
  [[nodiscard]] virtual bool is_training() const = 0;
  /// It may set the children's mode too.
  virtual void set_training(bool on) const = 0;
  /// Gives a view for as long as the module lives, and then null. For a module on the stack, which
  /// cannot say when that is, always null.
  [[nodiscard]] virtual std::function<Ptr()> weak() const = 0;
  /// Null for TorchScript.
  [[nodiscard]] virtual torch::nn::Module* native() const { return nullptr; }
};

inline std::string join_path(const std::string& path, const std::string& name) {
  return path.empty() ? name : path + '.' + name;
}

/// Calls `visit(path, module)` for `root` and each module within it, parents first. One that is
/// shared is visited under each of its paths.
template <class Visit>
void walk(const ModuleView::Ptr& root, const Visit& visit, const std::string& path = {}) {
  visit(path, root);
  for (const auto& [name, child] : root->children()) walk(child, visit, join_path(path, name));
}

}  // namespace lockstep::detail
