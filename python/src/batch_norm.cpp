#include "python/src/bindings.h"
#include "sync_bn/src/normalize.h"
#include "sync_bn/src/synchronize.h"

namespace lockstep::python {
namespace {

using detail::FoundLayer;
using detail::NormTensors;
using LayerPtr = std::shared_ptr<detail::NormLayer>;

/// A layer's name, its channels, and a function that gives its tensors, or None once it is gone.
using LayerDescription = std::tuple<std::string, std::int64_t, py::object>;

std::vector<FoundLayer> found_layers(const std::vector<LayerDescription>& descriptions) {
  using Tensors = std::optional<std::array<TensorArgument, 4>>;
  std::vector<FoundLayer> layers;
  for (const auto& [name, channels, function] : descriptions) {
    const auto read = [call = callback<Tensors>(function)]() -> std::optional<NormTensors> {
      const Tensors tensors = call();
      return tensors ? std::optional(std::make_from_tuple<NormTensors>(*tensors)) : std::nullopt;
    };
    layers.push_back({name, read().value(), channels, read, /*is_training=*/nullptr});
  }
  return layers;
}

std::vector<LayerPtr> synchronize(const std::vector<LayerDescription>& descriptions,
                                  const Group& group, CallSite site) {
  std::vector<FoundLayer> layers = found_layers(descriptions);
  std::vector<LayerPtr> handles;
  for (FoundLayer& found : layers)
    found.rebind = [&](LayerPtr layer) { handles.push_back(std::move(layer)); };
  const py::gil_scoped_release no_gil;
  detail::synchronize_layers(layers, group, std::move(site));
  return handles;
}

void average(const std::vector<LayerDescription>& descriptions, const Group& group, CallSite site) {
  const std::vector<FoundLayer> layers = found_layers(descriptions);
  const py::gil_scoped_release no_gil;
  detail::average_layers(layers, group, std::move(site));
}

at::Tensor normalize(const LayerPtr& layer, const at::Tensor& input, const TensorArgument& weight,
                     const TensorArgument& bias, double momentum, double eps) {
  return detail::normalize(layer, input, weight, bias, {momentum, eps});
}

}  // namespace

void bind_batch_norm(py::module_& module) {
  bind_class<detail::NormLayer, LayerPtr>(module, "NormLayer")
      .def("normalize", normalize, WithoutGil());
  module.def("synchronize_batch_norm", synchronize);
  module.def("average_running_statistics", average);
}

}  // namespace lockstep::python
