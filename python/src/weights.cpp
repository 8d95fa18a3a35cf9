#include "sharding/src/weights/weights.h"

#include <ranges>

#include <c10/core/InferenceMode.h>

#include "python/src/bindings.h"
#include "python/src/module_tree.h"
#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/offload/streaming.h"
#include "sharding/src/weights/offload_model.h"
#include "sharding/src/weights/weight_files.h"

LOCKSTEP_BY_KEYWORD(detail::OffloadOptions, weights, dtype, max_device_bytes, exclude, in_float32,
                    free_host_bytes);

namespace lockstep::python {
namespace {

void load_model(const std::filesystem::path& path, py::handle model, const Group& group,
                const LoadWeightsOptions& options, CallSite site) {
  const detail::ModelView view = view_model(model, Transient::left_out);
  const py::gil_scoped_release no_gil;
  detail::load_weights(path, view, group, options, std::move(site));
}

void save_model(const std::filesystem::path& path, py::handle model, const Group& group,
                const SaveWeightsOptions& options, const py::object& gather, CallSite site) {
  const detail::ModelView view = view_model(model, Transient::left_out);
  const detail::GatherWhole whole = callback<TensorArgument, const at::Tensor&>(gather);
  const py::gil_scoped_release no_gil;
  detail::save_weights(path, view, group, options, std::move(site), whole);
}

std::vector<at::Tensor> offload_model(py::handle model, const Group& group,
                                      const detail::OffloadOptions& options,
                                      const LoadWeightsOptions& naming, CallSite site) {
  const detail::ModelView view = view_model(model, Transient::left_out);
  const py::gil_scoped_release no_gil;
  return detail::offload_model(view, detail::CheckedGroup::of(group), options, naming,
                               std::move(site));
}

/// Empty for files that cannot be read, which the call that loads them then reports on every rank.
std::vector<std::string> names_in_files(const std::filesystem::path& path) {
  try {
    const detail::WeightFiles files(path);
    const auto names = std::views::keys(files.tensors());
    return {names.begin(), names.end()};
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

void bind_weights(py::module_& module) {
  module.def("load_weights", load_model);
  module.def("save_weights", save_model);
  module.def("names_in_files", names_in_files);
  module.def("offload_model", offload_model);
  module.def(
      "stream_to",
      [](at::Device device, const std::vector<at::Tensor>& weights, std::int64_t budget,
         bool poisons) {
        const c10::InferenceMode ordinary_tensors(false);
        detail::stream_to(device, weights, budget, poisons);
      },
      WithoutGil());
  module.def("repoint", detail::repoint);
  module.def("is_offloaded", detail::is_offloaded);
  module.def("read_only_in_store", detail::read_only_in_store);
}

}  // namespace lockstep::python
