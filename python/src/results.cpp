#include <lockstep/metrics.h>

#include "python/src/bindings.h"
#include "python/src/bound_struct.h"

namespace lockstep {

struct detail::ReportAccess {
  static python::BoundStruct<Report> bind(pybind11::module_& module) {
    return python::BoundStruct<Report>(module, "Report",
                                       "A metric's result as named numbers. It prints as a table.")
        .member("_numbers", &Report::numbers_)
        .member("_heading", &Report::heading_)
        .member("_labels", &Report::labels_)
        .member("_columns", &Report::columns_);
  }

  static pybind11::dict to_dict(const Report& report, const std::string& prefix, bool breakdown) {
    pybind11::dict numbers;
    for (const auto& [name, number] : report.numbers_)
      numbers[python::to_text(prefix + name)] = number;
    if (!breakdown) return numbers;
    for (const auto& [name, cells] : report.columns_) {
      for (std::size_t row = 0; row < cells.size(); ++row)
        numbers[python::to_text(fmt::format("{}{}/{}", prefix, name, report.labels_[row]))] =
            cells[row];
    }
    return numbers;
  }
};

namespace python {
namespace {

/// Binds a few numbers that print as a dataclass would.
template <class Scores, class... Bases>
BoundStruct<Scores, Bases...> bind_scores(py::module_& module, const char* name) {
  BoundStruct<Scores, Bases...> bound(module, name);
  bound.def("__repr__", [name](py::handle scores) {
    std::vector<std::string> parts;
    for (const py::handle field : py::module_::import("builtins").attr("dir")(scores)) {
      if (const std::string text = from_text(field); !text.starts_with('_'))
        parts.push_back(fmt::format("{}={}", text, from_text(py::repr(scores.attr(field)))));
    }
    return fmt::format("{}({})", name, fmt::join(parts, ", "));
  });
  return bound;
}

template <class Scores, class... Bases>
void bind_ranking(BoundStruct<Scores, Bases...> scores) {
  scores.member("positives", &Scores::positives)
      .member("negatives", &Scores::negatives)
      .member("auroc", &Scores::auroc)
      .member("average_precision", &Scores::average_precision)
      .member("best", &Scores::best)
      .member("curve", &Scores::curve);
}

void bind_report(py::module_& module) {
  using py::literals::operator""_a;
  constexpr auto kItself = py::return_value_policy::reference;
  const auto table = [](const Report& report) {
    const std::string text = report.table();
    return to_text(std::string_view(text).substr(0, text.find_last_not_of('\n') + 1));
  };
  const auto keys = [](const Report& report) {
    return py::list(detail::ReportAccess::to_dict(report, "", false));
  };
  detail::ReportAccess::bind(module)
      .def(py::init())
      .def(
          "add",
          [](Report& report, std::string name, const py::object& number) -> Report& {
            if (py::isinstance<py::int_>(number))
              return report.add(std::move(name), number.cast<std::int64_t>());
            return report.add(std::move(name), number.cast<double>());
          },
          "name"_a, "number"_a, kItself)
      .def("set_rows", &Report::set_rows, "heading"_a, "labels"_a, kItself)
      .def("add_column",
           py::overload_cast<std::string, const std::vector<std::int64_t>&>(&Report::add_column),
           "name"_a, "numbers"_a.noconvert(), kItself)
      .def("add_column",
           py::overload_cast<std::string, const std::vector<double>&>(&Report::add_column),
           "name"_a, "numbers"_a, kItself)
      .def("to_dict", &detail::ReportAccess::to_dict, "prefix"_a = "", py::kw_only(),
           "breakdown"_a = false)
      .def("table", &Report::table)
      .def("json", &Report::json)
      .def("keys", keys)
      .def("__iter__", [keys](const Report& report) { return py::iter(keys(report)); })
      .def("__getitem__", &Report::operator[])
      .def("__repr__", table);
}

}  // namespace

void bind_results(py::module_& module) {
  bind_report(module);
  bind_scores<F1Scores>(module, "F1Scores")
      .member("precision", &F1Scores::precision)
      .member("recall", &F1Scores::recall)
      .member("f1", &F1Scores::f1);
  bind_scores<ClassScores, F1Scores>(module, "ClassScores")
      .member("support", &ClassScores::support)
      .member("predicted", &ClassScores::predicted)
      .member("correct", &ClassScores::correct);
  bind_scores<CalibrationResult::Bin>(module, "CalibrationBin")
      .member("samples", &CalibrationResult::Bin::samples)
      .member("confidence", &CalibrationResult::Bin::confidence)
      .member("accuracy", &CalibrationResult::Bin::accuracy);
  bind_scores<SegmentationResult::Class>(module, "SegmentationScores")
      .member("iou", &SegmentationResult::Class::iou)
      .member("dice", &SegmentationResult::Class::dice)
      .member("accuracy", &SegmentationResult::Class::accuracy)
      .member("pixels", &SegmentationResult::Class::pixels);
  bind_scores<DetectionScores>(module, "DetectionScores")
      .member("ap", &DetectionScores::ap)
      .member("ap50", &DetectionScores::ap50)
      .member("ap75", &DetectionScores::ap75)
      .member("ap_small", &DetectionScores::ap_small)
      .member("ap_medium", &DetectionScores::ap_medium)
      .member("ap_large", &DetectionScores::ap_large)
      .member("ar", &DetectionScores::ar)
      .member("ar_small", &DetectionScores::ar_small)
      .member("ar_medium", &DetectionScores::ar_medium)
      .member("ar_large", &DetectionScores::ar_large)
      .member("ar50", &DetectionScores::ar50)
      .member("ar75", &DetectionScores::ar75)
      .def_property_readonly("stats", &DetectionScores::stats)
      .def_property_readonly("keypoint_stats", &DetectionScores::keypoint_stats);
  bind_scores<BestThreshold, F1Scores>(module, "BestThreshold")
      .member("threshold", &BestThreshold::threshold);
  bind_scores<DetectionCurves>(module, "DetectionCurves")
      .member("precision", &DetectionCurves::precision)
      .member("scores", &DetectionCurves::scores)
      .member("best", &DetectionCurves::best);
  bind_scores<PrecisionRecallCurve>(module, "PrecisionRecallCurve")
      .member("thresholds", &PrecisionRecallCurve::thresholds)
      .member("precision", &PrecisionRecallCurve::precision)
      .member("recall", &PrecisionRecallCurve::recall);
  bind_ranking(bind_scores<RankingScores>(module, "RankingScores"));
  bind_scores<RegressionScores>(module, "RegressionScores")
      .member("mae", &RegressionScores::mae)
      .member("mse", &RegressionScores::mse)
      .member("rmse", &RegressionScores::rmse)
      .member("max_error", &RegressionScores::max_error)
      .member("r2", &RegressionScores::r2);

  BoundStruct<ClassificationResult, Report>(module, "ClassificationResult")
      .member("samples", &ClassificationResult::samples)
      .member("accuracy", &ClassificationResult::accuracy)
      .member("top_k_accuracy", &ClassificationResult::top_k_accuracy)
      .member("micro", &ClassificationResult::micro)
      .member("macro", &ClassificationResult::macro)
      .member("weighted", &ClassificationResult::weighted)
      .member("per_class", &ClassificationResult::per_class);
  BoundStruct<ConfusionMatrixResult, Report>(module, "ConfusionMatrixResult")
      .member("samples", &ConfusionMatrixResult::samples)
      .member("counts", &ConfusionMatrixResult::counts);
  BoundStruct<CalibrationResult, Report>(module, "CalibrationResult")
      .member("samples", &CalibrationResult::samples)
      .member("expected_error", &CalibrationResult::expected_error)
      .member("maximum_error", &CalibrationResult::maximum_error)
      .member("per_bin", &CalibrationResult::per_bin);
  BoundStruct<SegmentationResult, Report>(module, "SegmentationResult")
      .member("pixels", &SegmentationResult::pixels)
      .member("mean_iou", &SegmentationResult::mean_iou)
      .member("mean_dice", &SegmentationResult::mean_dice)
      .member("mean_accuracy", &SegmentationResult::mean_accuracy)
      .member("overall_accuracy", &SegmentationResult::overall_accuracy)
      .member("per_class", &SegmentationResult::per_class);
  BoundStruct<DetectionResult, Report, DetectionScores>(module, "DetectionResult")
      .member("images", &DetectionResult::images)
      .member("per_class", &DetectionResult::per_class)
      .member("curves", &DetectionResult::curves);
  BoundStruct<TaggingResult, Report>(module, "TaggingResult")
      .member("tokens", &TaggingResult::tokens)
      .member("accuracy", &TaggingResult::accuracy)
      .member("micro", &TaggingResult::micro)
      .member("macro", &TaggingResult::macro)
      .member("weighted", &TaggingResult::weighted)
      .member("per_type", &TaggingResult::per_type);
  BoundStruct<PerplexityResult, Report>(module, "PerplexityResult")
      .member("tokens", &PerplexityResult::tokens)
      .member("loss", &PerplexityResult::loss)
      .member("perplexity", &PerplexityResult::perplexity);
  bind_ranking(BoundStruct<BinaryRankingResult, Report>(module, "BinaryRankingResult"));
  BoundStruct<ClassRankingResult, Report>(module, "ClassRankingResult")
      .member("macro_auroc", &ClassRankingResult::macro_auroc)
      .member("macro_average_precision", &ClassRankingResult::macro_average_precision)
      .member("weighted_auroc", &ClassRankingResult::weighted_auroc)
      .member("weighted_average_precision", &ClassRankingResult::weighted_average_precision)
      .member("per_class", &ClassRankingResult::per_class);
  BoundStruct<MultiLabelResult, Report>(module, "MultiLabelResult")
      .member("samples", &MultiLabelResult::samples)
      .member("subset_accuracy", &MultiLabelResult::subset_accuracy)
      .member("hamming_loss", &MultiLabelResult::hamming_loss)
      .member("micro", &MultiLabelResult::micro)
      .member("macro", &MultiLabelResult::macro)
      .member("weighted", &MultiLabelResult::weighted)
      .member("per_sample", &MultiLabelResult::per_sample)
      .member("per_class", &MultiLabelResult::per_class);
  BoundStruct<RegressionResult, Report, RegressionScores>(module, "RegressionResult")
      .member("samples", &RegressionResult::samples)
      .member("per_output", &RegressionResult::per_output);
  BoundStruct<SummaryResult, Report>(module, "SummaryResult")
      .member("mean", &SummaryResult::mean)
      .member("sum", &SummaryResult::sum)
      .member("min", &SummaryResult::min)
      .member("max", &SummaryResult::max)
      .member("weight", &SummaryResult::weight);
}

}  // namespace python
}  // namespace lockstep
