#include "python/src/module_tree.h"

namespace lockstep::python {
namespace {

using detail::ModuleView;
using detail::NamedTensor;

/// Weak references to a model's modules, which all its views share.
using References = std::vector<py::object>;

/// Calls `visit(name, value)` for each entry of one of a module's tables.
template <class Visit>
void for_each_entry(py::handle module, const char* table, const Visit& visit) {
  PyObject* const items = PyMapping_Items(module.attr(table).ptr());
  if (items == nullptr) throw py::error_already_set();
  for (const py::handle item : py::reinterpret_steal<py::list>(items))
    visit(py::handle(PyTuple_GET_ITEM(item.ptr(), 0)), py::handle(PyTuple_GET_ITEM(item.ptr(), 1)));
}

class PythonView final : public ModuleView {
 public:
  static Ptr read(py::handle module, Transient transient,
                  const std::shared_ptr<References>& references) {
    const auto view = std::make_shared<PythonView>();
    for_each_entry(module, "_modules", [&](py::handle name, py::handle child) {
      if (!child.is_none())
        view->children_.emplace_back(name.cast<std::string>(), read(child, transient, references));
    });
    for (const auto& [name, child] : view->children_) {
      if (std::ranges::count(kWrappers, name) > 0) return child;
    }
    const auto add_to = [](std::vector<NamedTensor>& list, py::handle name, py::handle tensor) {
      list.push_back({name.cast<std::string>(), tensor.cast<TensorArgument>()});
    };
    for_each_entry(module, "_parameters", [&](py::handle name, py::handle tensor) {
      add_to(view->parameters_, name, tensor);
    });
    for_each_entry(module, "_buffers", [&](py::handle name, py::handle tensor) {
      if (transient == Transient::included ||
          !module.attr("_non_persistent_buffers_set").contains(name))
        add_to(view->buffers_, name, tensor);
    });
    view->identity_ = module.ptr();
    view->type_name_ = Py_TYPE(module.ptr())->tp_name;
    // A frozen TorchScript module has no mode.
    view->is_training_ = py::getattr(module, "training", Py_False).is(py::handle(Py_True));
    view->transient_ = transient;
    view->references_ = references;
    view->reference_ = references->emplace_back(py::weakref(module));
    return view;
  }

  const void* identity() const override { return identity_; }
  std::string type_name() const override { return type_name_; }
  std::vector<NamedTensor> parameters() const override { return parameters_; }
  std::vector<NamedTensor> buffers() const override { return buffers_; }
  std::vector<std::pair<std::string, Ptr>> children() const override { return children_; }
  bool is_training() const override { return is_training_; }
  void set_training(bool on) const override {
    const py::gil_scoped_acquire gil;
    const py::object module = reference_();
    try {
      if (py::hasattr(module, "training")) module.attr("train")(on);
    } catch (py::error_already_set& error) {
      // Modes are restored by a destructor.
      error.discard_as_unraisable(module);
    }
  }
  std::function<Ptr()> weak() const override {
    return [references = references_, reference = reference_, transient = transient_] {
      return with_gil([&] {
        const py::object module = reference();
        return module.is_none() ? nullptr : view_module(module, transient);
      });
    };
  }

 private:
  const void* identity_ = nullptr;
  std::string type_name_;
  std::vector<NamedTensor> parameters_;
  std::vector<NamedTensor> buffers_;
  std::vector<std::pair<std::string, Ptr>> children_;
  bool is_training_ = false;
  Transient transient_ = Transient::included;
  std::shared_ptr<References> references_;
  /// One of those.
  py::handle reference_;
};

}  // namespace

ModuleView::Ptr view_module(py::handle module, Transient transient) {
  return PythonView::read(module, transient, share(References()));
}

detail::ModelView view_model(py::handle model, Transient transient) {
  if (py::isinstance<py::list>(model)) return detail::ModelView::of(model.cast<TensorArguments>());
  return detail::ModelView::of(view_module(model, transient));
}

}  // namespace lockstep::python
