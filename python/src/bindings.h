#pragma once

#include "python/src/keywords.h"

// The parts of `lockstep._core`. The build generates its stub, _core.pyi, from them.

namespace lockstep::python {

/// Binds a class whose destructor may wait for the core's threads.
template <class Class, class... Bases>
py::class_<Class, Bases...> bind_class(py::module_& module, const char* name) {
  return {module, name, py::release_gil_before_calling_cpp_dtor()};
}

void bind_runtime(py::module_& module);
void bind_collectives(py::module_& module);
void bind_world(py::module_& module);
void bind_backend(py::module_& module);
void bind_training(py::module_& module);
void bind_split_loss(py::module_& module);
void bind_optimizers(py::module_& module);
void bind_checkpoints(py::module_& module);
void bind_weights(py::module_& module);
void bind_batch_norm(py::module_& module);
void bind_gather(py::module_& module);
void bind_results(py::module_& module);
void bind_metrics(py::module_& module);
void bind_evaluation(py::module_& module);

}  // namespace lockstep::python
