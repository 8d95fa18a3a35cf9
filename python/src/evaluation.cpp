#include <lockstep/metrics.h>

#include "python/src/bindings.h"
#include "python/src/module_tree.h"

namespace lockstep::python {
namespace {

using Rows = const at::Tensor&;

ModelRef refer_to(py::handle model) {
  return model.is_none() ? ModelRef(nullptr) : ModelRef(view_module(model, Transient::left_out));
}

/// Python draws the progress bar itself.
template <class Options>
void report_progress(Options& options, const py::object& on_progress) {
  options.show_progress = false;
  options.on_progress = callback<void, std::int64_t>(on_progress);
}

LoopResult run_evaluation(py::handle model, std::int64_t num_samples, const Group& group,
                          EvaluateOptions options, const py::object& on_progress,
                          const py::object& forward, const py::object& consume, CallSite site) {
  const ModelRef reference = refer_to(model);
  report_progress(options, on_progress);
  const auto on_forward = callback<void, Rows>(forward);
  const auto on_consume = callback<void, Rows>(consume);
  const py::gil_scoped_release no_gil;
  return detail::evaluate_rows(reference, num_samples, group, options, on_forward, on_consume,
                               std::move(site));
}

LoopResult run_mc_dropout(py::handle model, std::int64_t num_samples, const Group& group,
                          McDropoutOptions options, const py::object& on_progress,
                          const py::object& forward, const py::object& consume, CallSite site) {
  const ModelRef reference = refer_to(model);
  report_progress(options, on_progress);
  const auto on_forward = callback<TensorArgument, Rows>(forward);
  const auto on_consume = callback<void, Rows, const Uncertainty&>(consume);
  const py::gil_scoped_release no_gil;
  return mc_dropout(reference, num_samples, group, options, on_forward, on_consume,
                    std::move(site));
}

}  // namespace

void bind_evaluation(py::module_& module) {
  module.def("evaluate", run_evaluation);
  module.def("mc_dropout", run_mc_dropout);
  bind_class<Collector>(module, "Collector")
      .def(py::init<std::int64_t, const Group&, const CollectorOptions&, CallSite>(), WithoutGil())
      .def("append", py::overload_cast<Rows, const at::Tensor&>(&Collector::append), WithoutGil())
      .def("append_ragged",
           py::overload_cast<Rows, const std::vector<at::Tensor>&>(&Collector::append),
           WithoutGil())
      .def("finish", &Collector::finish, WithoutGil());
}

}  // namespace lockstep::python
