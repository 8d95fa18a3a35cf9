#include <numeric>

#include <lockstep/metrics.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/backlog.h"
#include "metrics/src/coco/masks.h"
#include "python/src/bindings.h"

namespace lockstep::python {
namespace {

using detail::MetricAccess;

template <class Class>
py::class_<Class> bind_copyable(py::module_& module, const char* name) {
  return py::class_<Class>(module, name)
      .def("__deepcopy__", [](const Class& original, py::handle /*memo*/) { return original; })
      .def("__reduce__", [name](const Class& /*original*/) {
        detail::throw_locally("pickle",
                              fmt::format("a {} holds only what this rank has seen. Store its "
                                          "state_dict(world), or its result.",
                                          name));
      });
}

template <class Class, class... Options>
py::class_<Class> bind_metric(py::module_& module, const char* name) {
  return bind_copyable<Class>(module, name)
      .def(py::init<Options...>())
      .def(
          "state", [](const Class& metric) { return MetricAccess::state(metric); },
          py::return_value_policy::reference_internal)
      .def(
          "finish",
          [](const Class& metric, const Totals& totals) {
            return MetricAccess::finish(metric, totals);
          },
          WithoutGil());
}

/// For a metric of predictions and labels.
template <class Class, class... Options>
py::class_<Class> bind_labelled(py::module_& module, const char* name) {
  return bind_metric<Class, Options...>(module, name)
      .def("update", py::overload_cast<const at::Tensor&, const at::Tensor&>(&Class::update),
           WithoutGil());
}

void bind_state(py::module_& module) {
  py::class_<Totals>(module, "Totals", "A metric's merged state, as CPU tensors by their names.")
      .def("__getitem__", &Totals::at);
  bind_copyable<MetricState>(module, "MetricState")
      .def(py::init<std::string, std::string>())
      .def("declare",
           [](MetricState& state, std::string name, Merge rule, at::ScalarType dtype,
              const std::vector<std::int64_t>& shape) {
             state.declare(std::move(name), rule, dtype, shape);
           })
      .def("add", py::overload_cast<std::string_view, const at::Tensor&>(&MetricState::add),
           WithoutGil())
      .def(
          "add",
          [](MetricState& state, std::string_view name, const Number& number) {
            state.add(name, scalar_of(number));
          },
          WithoutGil())
      .def("accumulator",
           [](MetricState& state, std::string_view name, at::Device device) {
             detail::score_backlog(state);
             return state.accumulator(name, device);
           })
      .def("flag", &MetricState::flag, WithoutGil())
      .def("refuse",
           [](MetricState& state, const std::string& problem) -> py::typing::NoReturn {
             state.refuse(problem);
           })
      .def("merge", detail::merge_state, WithoutGil())
      .def("reset", detail::reset_state)
      .def("save", detail::save_state, WithoutGil())
      .def("load", detail::load_state, WithoutGil())
      .def("local_totals", detail::local_totals, WithoutGil());
  module.def(
      "group_totals",
      [](const Group& group, const std::vector<const MetricState*>& states, CallSite site) {
        return detail::group_totals(group, states, std::move(site));
      },
      WithoutGil());
}

/// Boxes, labels, scores or crowd flags, areas, keypoints and dense masks; then encoded masks.
using ImageSide = std::pair<std::array<TensorArgument, 6>, std::vector<Mask>>;

Masks masks_of(ImageSide& side) {
  return side.second.empty() ? Masks(side.first.back()) : Masks(std::move(side.second));
}

/// The images are only lent, so that their tensors are let go of with the GIL.
void update_detection(Detection& metric,
                      std::vector<std::tuple<std::int64_t, ImageSide, ImageSide>>& images) {
  for (auto& [id, detected, truth] : images) {
    const auto& found = detected.first;
    const auto& given = truth.first;
    metric.update(id, {found[0], found[2], found[1], masks_of(detected), found[4], found[3]},
                  {given[0], given[1], given[2], given[3], masks_of(truth), given[4]});
  }
}

/// The arguments of `Mask::from_rle`.
using Rle = std::tuple<std::vector<std::int64_t>, std::int64_t, std::int64_t>;

Rle rle_of(const Mask& mask) {
  const detail::Edges& edges = detail::MaskAccess::edges(mask);
  std::vector<std::int64_t> counts(edges.begin(), edges.end());
  counts.push_back(mask.height() * mask.width());
  std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
  return {std::move(counts), mask.height(), mask.width()};
}

Mask mask_of(const std::vector<std::int64_t>& counts, std::int64_t height, std::int64_t width) {
  return Mask::from_rle(counts, height, width);
}

void bind_mask(py::module_& module) {
  using py::literals::operator""_a;
  py::class_<Mask>(module, "Mask",
                   "The pixels of one object, run-length encoded as in pycocotools.")
      .def(py::pickle(&rle_of, [](const Rle& rle) { return std::apply(mask_of, rle); }))
      .def_static("from_rle",
                  py::overload_cast<std::string_view, std::int64_t, std::int64_t>(&Mask::from_rle),
                  "counts"_a, "height"_a, "width"_a, "From the 'counts' of COCO's RLE.")
      .def_static("from_rle", mask_of, "counts"_a, "height"_a, "width"_a)
      .def_static("from_polygons", &Mask::from_polygons, "polygons"_a, "height"_a, "width"_a,
                  "The union of polygons, each given as x, y, x, y, ... in pixels.")
      .def_property_readonly("height", &Mask::height)
      .def_property_readonly("width", &Mask::width)
      .def_property_readonly("area", &Mask::area)
      .def_property_readonly("box", &Mask::box);
}

}  // namespace

void bind_metrics(py::module_& module) {
  bind_state(module);
  bind_labelled<Classification, ClassificationOptions>(module, "Classification");
  bind_labelled<ConfusionMatrix, ConfusionMatrixOptions>(module, "ConfusionMatrix");
  bind_labelled<Calibration, CalibrationOptions>(module, "Calibration");
  bind_labelled<Segmentation, SegmentationOptions>(module, "Segmentation");
  bind_labelled<MultiLabel, MultiLabelOptions>(module, "MultiLabel");
  bind_labelled<ClassRanking, ClassRankingOptions>(module, "ClassRanking");
  bind_labelled<Regression, RegressionOptions>(module, "Regression");
  bind_labelled<Perplexity, PerplexityOptions>(module, "Perplexity");
  bind_labelled<BinaryRanking, BinaryRankingOptions>(module, "BinaryRanking");
  bind_labelled<Summary>(module, "Summary")
      .def("update_alike", py::overload_cast<const at::Tensor&, double>(&Summary::update),
           WithoutGil());
  bind_labelled<Tagging, TaggingOptions>(module, "Tagging")
      .def("update_by_names",
           py::overload_cast<const std::vector<std::string>&, const std::vector<std::string>&>(
               &Tagging::update),
           WithoutGil());
  bind_mask(module);
  bind_metric<Detection, DetectionOptions>(module, "Detection")
      .def("update", update_detection, WithoutGil());

  bind_copyable<TopSamples>(module, "TopSamples")
      .def(py::init<TopSamplesOptions>())
      .def("update", &TopSamples::update, WithoutGil())
      .def("compute", &TopSamples::compute, WithoutGil())
      .def("save", &TopSamples::state_dict, WithoutGil())
      .def("load", &TopSamples::load_state_dict, WithoutGil());
}

}  // namespace lockstep::python
