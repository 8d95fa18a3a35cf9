#include <lockstep/metrics.h>

#include "python/src/bindings.h"
#include "python/src/module_tree.h"

namespace lockstep::python {
namespace {

using Rows = const at::Tensor&;

ModelRef refer_to(py::handle model) {
  return model.is_none() ? ModelRef(nullptr) : ModelRef(view_module(model, Transient::left_out));
}

auto run_evaluation(py::handle model, std::int64_t num_samples, const Group& group,
                    std::int64_t max_rows, bool balance, bool check_replicas,
                    const py::object& on_progress, const py::object& forward,
                    const py::object& consume, CallSite site) {
  const ModelRef reference = refer_to(model);
  const EvaluateOptions options{max_rows, /*show_progress=*/false,
                                callback<void, std::int64_t>(on_progress), balance, check_replicas};
  const auto on_forward = callback<void, Rows>(forward);
  const auto on_consume = callback<void, Rows>(consume);
  const py::gil_scoped_release no_gil;
  const LoopResult result = detail::evaluate_rows(reference, num_samples, group, options,
                                                  on_forward, on_consume, std::move(site));
  return std::pair(result.largest_forward_rows, result.retries);
}

auto run_mc_dropout(py::handle model, std::int64_t num_samples, const Group& group,
                    std::int64_t draws, std::int64_t max_rows, std::uint64_t seed,
                    bool probabilities, bool check_replicas, const py::object& on_progress,
                    const py::object& forward, const py::object& consume, CallSite site) {
  const ModelRef reference = refer_to(model);
  const McDropoutOptions options{draws,
                                 max_rows,
                                 seed,
                                 probabilities,
                                 /*show_progress=*/false,
                                 callback<void, std::int64_t>(on_progress),
                                 check_replicas};
  const auto on_forward = callback<TensorArgument, Rows>(forward);
  const auto on_consume = callback<void, Rows, const std::vector<at::Tensor>&>(consume);
  const py::gil_scoped_release no_gil;
  const LoopResult result = mc_dropout(
      reference, num_samples, group, options, on_forward,
      [&](Rows rows, const Uncertainty& found) {
        on_consume(rows, {found.mean, found.variance, found.entropy, found.bald, found.margin});
      },
      std::move(site));
  return std::pair(result.largest_forward_rows, result.retries);
}

Collector make_collector(std::int64_t num_samples, const Group& group, std::int64_t max_bytes,
                         std::optional<int> root, const std::optional<std::filesystem::path>& path,
                         CallSite site) {
  const py::gil_scoped_release no_gil;
  return {num_samples, group, {max_bytes, root, path.value_or("")}, std::move(site)};
}

}  // namespace

void bind_evaluation(py::module_& module) {
  module.def("evaluate", run_evaluation);
  module.def("mc_dropout", run_mc_dropout);
  bind_class<Collector>(module, "Collector")
      .def(py::init(&make_collector))
      .def("append", py::overload_cast<Rows, const at::Tensor&>(&Collector::append), WithoutGil())
      .def("append_ragged",
           py::overload_cast<Rows, const std::vector<at::Tensor>&>(&Collector::append),
           WithoutGil())
      .def(
          "finish",
          [](Collector& collector, CallSite site) {
            Collected collected = collector.finish(std::move(site));
            return std::pair(std::move(collected.values), std::move(collected.ragged));
          },
          WithoutGil());
}

}  // namespace lockstep::python
