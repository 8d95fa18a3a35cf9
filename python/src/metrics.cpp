#include <numeric>

#include <lockstep/metrics.h>

#include "metrics/src/coco/masks.h"
#include "python/src/bindings.h"

namespace lockstep::python {
namespace {

using detail::MetricAccess;
using Index = std::optional<std::int64_t>;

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

template <class Class>
py::class_<Class> bind_metric(py::module_& module, const char* name) {
  return bind_copyable<Class>(module, name)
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
template <class Class>
py::class_<Class> bind_labelled(py::module_& module, const char* name) {
  return bind_metric<Class>(module, name)
      .def("update", py::overload_cast<const at::Tensor&, const at::Tensor&>(&Class::update),
           WithoutGil());
}

void bind_state(py::module_& module) {
  py::class_<Totals>(module, "Totals", "A metric's merged state, as CPU tensors by their names.")
      .def("__getitem__", &Totals::at);
  bind_copyable<MetricState>(module, "MetricState")
      .def(py::init<std::string, std::string>())
      .def("declare",
           [](MetricState& state, std::string name, Named<Merge> rule, at::ScalarType dtype,
              const std::vector<std::int64_t>& shape) {
             state.declare(std::move(name), rule.value, dtype, shape);
           })
      .def("add", py::overload_cast<std::string_view, const at::Tensor&>(&MetricState::add),
           WithoutGil())
      .def(
          "add",
          [](MetricState& state, std::string_view name, const Number& number) {
            state.add(name, scalar_of(number));
          },
          WithoutGil())
      .def("accumulator", &MetricState::accumulator)
      .def("flag", &MetricState::flag, WithoutGil())
      .def("refuse", &MetricState::refuse)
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

Mask mask_of(const Rle& rle) {
  const auto& [counts, height, width] = rle;
  return Mask::from_rle(counts, height, width);
}

void bind_mask(py::module_& module) {
  using py::literals::operator""_a;
  py::class_<Mask> bound(module, "Mask", "The pixels of one object, run-length encoded.");
  bound.attr("__module__") = "lockstep";
  bound.def(py::pickle(&rle_of, &mask_of))
      .def_static("from_rle",
                  py::overload_cast<std::string_view, std::int64_t, std::int64_t>(&Mask::from_rle),
                  "counts"_a, "height"_a, "width"_a)
      .def_static(
          "from_rle",
          [](const std::vector<std::int64_t>& counts, std::int64_t height, std::int64_t width) {
            return Mask::from_rle(counts, height, width);
          },
          "counts"_a, "height"_a, "width"_a)
      .def_static("from_polygons", &Mask::from_polygons, "polygons"_a, "height"_a, "width"_a)
      .def_property_readonly("height", &Mask::height)
      .def_property_readonly("width", &Mask::width)
      .def_property_readonly("area", &Mask::area)
      .def_property_readonly("box", &Mask::box);
}

void bind_detection(py::module_& module) {
  bind_metric<Detection>(module, "Detection")
      .def(py::init([](Named<BoxFormat> format, std::array<std::int64_t, 3> max_detections,
                       std::map<std::int64_t, std::string> categories, Named<IouType> iou_type,
                       std::int64_t max_poses, std::optional<std::vector<double>> sigmas) {
        DetectionOptions options{format.value, max_detections, std::move(categories),
                                 iou_type.value, max_poses};
        if (sigmas) options.sigmas = std::move(*sigmas);
        return Detection(options);
      }))
      .def("update", update_detection, WithoutGil());
}

}  // namespace

void bind_metrics(py::module_& module) {
  bind_state(module);
  bind_labelled<Classification>(module, "Classification")
      .def(py::init([](std::int64_t classes, Index ignored, Index top_k) {
        return Classification({classes, ignored, top_k});
      }));
  bind_labelled<ConfusionMatrix>(module, "ConfusionMatrix")
      .def(py::init([](std::int64_t classes, Index ignored) {
        return ConfusionMatrix(ConfusionMatrixOptions{classes, ignored});
      }));
  bind_labelled<Calibration>(module, "Calibration")
      .def(py::init([](std::int64_t bins, bool probabilities, Index ignored) {
        return Calibration({bins, probabilities, ignored});
      }));
  bind_labelled<Segmentation>(module, "Segmentation")
      .def(py::init([](std::int64_t classes, Index ignored, bool reduce_labels, bool align_corners,
                       std::map<std::int64_t, std::int64_t> label_map) {
        return Segmentation({classes, ignored, reduce_labels, align_corners, std::move(label_map)});
      }));
  bind_labelled<MultiLabel>(module, "MultiLabel")
      .def(py::init([](std::int64_t classes, double threshold, bool probabilities, Index ignored) {
        return MultiLabel({classes, threshold, probabilities, ignored});
      }));
  bind_labelled<ClassRanking>(module, "ClassRanking")
      .def(py::init([](std::int64_t classes, bool multi_label, bool probabilities, Index thresholds,
                       std::int64_t max_bytes, Index ignored) {
        return ClassRanking({classes, multi_label, probabilities, thresholds, max_bytes, ignored});
      }));
  bind_labelled<Regression>(module, "Regression").def(py::init([](std::int64_t outputs) {
    return Regression(RegressionOptions{outputs});
  }));
  bind_labelled<Perplexity>(module, "Perplexity").def(py::init([](Index ignored) {
    return Perplexity(PerplexityOptions{ignored});
  }));
  bind_labelled<BinaryRanking>(module, "BinaryRanking").def(py::init([](Index ignored) {
    return BinaryRanking(BinaryRankingOptions{ignored});
  }));
  bind_labelled<Summary>(module, "Summary")
      .def(py::init())
      .def("update_alike", py::overload_cast<const at::Tensor&, double>(&Summary::update),
           WithoutGil());
  bind_labelled<Tagging>(module, "Tagging")
      .def(py::init(
          [](std::vector<std::string> tags, std::optional<Named<TagScheme>> strict, Index ignored) {
            return Tagging(
                {std::move(tags), strict ? std::optional(strict->value) : std::nullopt, ignored});
          }))
      .def("update_by_names",
           py::overload_cast<const std::vector<std::string>&, const std::vector<std::string>&>(
               &Tagging::update),
           WithoutGil());
  bind_mask(module);
  bind_detection(module);

  bind_copyable<TopSamples>(module, "TopSamples")
      .def(py::init(
          [](std::int64_t k, bool smallest) { return TopSamples(TopSamplesOptions{k, smallest}); }))
      .def("update", &TopSamples::update, WithoutGil())
      .def(
          "compute",
          [](const TopSamples& top, const Group& group, CallSite site) {
            RankedSamples ranked = top.compute(group, std::move(site));
            return std::pair(std::move(ranked.ids), std::move(ranked.scores));
          },
          WithoutGil())
      .def("save", &TopSamples::state_dict, WithoutGil())
      .def("load", &TopSamples::load_state_dict, WithoutGil());
}

}  // namespace lockstep::python
