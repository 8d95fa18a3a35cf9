#include <lockstep/metrics.h>

#include "python/src/bindings.h"
#include "python/src/bound_struct.h"

namespace lockstep {

struct detail::ReportAccess {
  static python::BoundStruct<Report> bind(pybind11::module_& module) {
    return python::BoundStruct<Report>(
               module, "Report",
               "A metric's result as named numbers, with an optional breakdown. It prints as a "
               "table. A score without data is NaN.")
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
BoundStruct<Scores, Bases...> bind_scores(py::module_& module, const char* name, const char* doc) {
  BoundStruct<Scores, Bases...> bound(module, name, doc);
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
  scores.members(
      LOCKSTEP_NAMED_FIELDS(Scores, positives, negatives, auroc, average_precision, best, curve));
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
      .def("set_rows", &Report::set_rows, "heading"_a, "labels"_a, kItself,
           "Starts the breakdown, with a row for each label. `heading` says what they are.")
      .def("add_column",
           py::overload_cast<std::string, const std::vector<std::int64_t>&>(&Report::add_column),
           "name"_a, "numbers"_a.noconvert(), kItself)
      .def("add_column",
           py::overload_cast<std::string, const std::vector<double>&>(&Report::add_column),
           "name"_a, "numbers"_a, kItself)
      .def("to_dict", &detail::ReportAccess::to_dict, "prefix"_a = "", py::kw_only(),
           "breakdown"_a = false,
           "The numbers for a logger, with `breakdown` also each row's, as COLUMN/LABEL.")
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
  bind_scores<F1Scores>(module, "F1Scores",
                        "0/0 is 0 for a class that occurs, and NaN for one that does not.")
      .members(LOCKSTEP_NAMED_FIELDS(F1Scores, precision, recall, f1));
  bind_scores<ClassScores, F1Scores>(module, "ClassScores",
                                     "`support` is how often the class occurs in the truth.")
      .members(LOCKSTEP_NAMED_FIELDS(ClassScores, support, predicted, correct));
  bind_scores<CalibrationResult::Bin>(module, "CalibrationBin",
                                      "The samples whose confidence fell in one bin.")
      .members(LOCKSTEP_NAMED_FIELDS(CalibrationResult::Bin, samples, confidence, accuracy));
  bind_scores<SegmentationResult::Class>(module, "SegmentationScores",
                                         "Of one class; NaN where it does not occur.")
      .members(LOCKSTEP_NAMED_FIELDS(SegmentationResult::Class, iou, dice, accuracy, pixels));
  bind_scores<DetectionScores>(
      module, "DetectionScores",
      "COCO's numbers. NaN stands for the -1 of pycocotools. `stats` has its 12 for boxes and "
      "masks, and `keypoint_stats` its 10 for keypoints, in its order.")
      .members(LOCKSTEP_NAMED_FIELDS(DetectionScores, ap, ap50, ap75, ap_small, ap_medium, ap_large,
                                     ar, ar_small, ar_medium, ar_large, ar50, ar75))
      .def_property_readonly("stats", &DetectionScores::stats)
      .def_property_readonly("keypoint_stats", &DetectionScores::keypoint_stats);
  bind_scores<BestThreshold, F1Scores>(
      module, "BestThreshold",
      "The threshold with the highest F1, where a score at or above it is a prediction.")
      .members(LOCKSTEP_NAMED_FIELDS(BestThreshold, threshold));
  bind_scores<DetectionCurves>(
      module, "DetectionCurves",
      "One category's precision-recall curves, and its best threshold at an IoU of 0.5. For 10 IoU "
      "thresholds and 101 recalls, `precision` is the best at that recall or beyond, and `scores` "
      "has the score at which the recall is reached.")
      .members(LOCKSTEP_NAMED_FIELDS(DetectionCurves, precision, scores, best));
  bind_scores<PrecisionRecallCurve>(
      module, "PrecisionRecallCurve",
      "A point for each score that a positive sample has, the highest first.")
      .members(LOCKSTEP_NAMED_FIELDS(PrecisionRecallCurve, thresholds, precision, recall));
  bind_ranking(bind_scores<RankingScores>(
      module, "RankingScores", "Of one class. `auroc` is NaN unless both labels occur."));
  bind_scores<RegressionScores>(
      module, "RegressionScores",
      "The mean absolute error, the mean squared error, its root, the largest error, and R².")
      .members(LOCKSTEP_NAMED_FIELDS(RegressionScores, mae, mse, rmse, max_error, r2));

  BoundStruct<ClassificationResult, Report>(module, "ClassificationResult",
                                            "`top_k_accuracy` is NaN unless `top_k` was set.")
      .members(LOCKSTEP_NAMED_FIELDS(ClassificationResult, samples, accuracy, top_k_accuracy, micro,
                                     macro, weighted, per_class));
  BoundStruct<ConfusionMatrixResult, Report>(module, "ConfusionMatrixResult",
                                             "`counts[label][prediction]` is int64, on the CPU.")
      .members(LOCKSTEP_NAMED_FIELDS(ConfusionMatrixResult, samples, counts));
  BoundStruct<CalibrationResult, Report>(
      module, "CalibrationResult",
      "The gap between the bins' confidence and accuracy: its mean over samples, and its largest.")
      .members(LOCKSTEP_NAMED_FIELDS(CalibrationResult, samples, expected_error, maximum_error,
                                     per_bin));
  BoundStruct<SegmentationResult, Report>(
      module, "SegmentationResult", "The means are over the classes for which a score is defined.")
      .members(LOCKSTEP_NAMED_FIELDS(SegmentationResult, pixels, mean_iou, mean_dice, mean_accuracy,
                                     overall_accuracy, per_class));
  BoundStruct<DetectionResult, Report, DetectionScores>(
      module, "DetectionResult", "The scores are means over the categories that have objects.")
      .members(LOCKSTEP_NAMED_FIELDS(DetectionResult, images, per_class, curves));
  BoundStruct<TaggingResult, Report>(module, "TaggingResult",
                                     "`accuracy` is of tokens, and the others of entities.")
      .members(
          LOCKSTEP_NAMED_FIELDS(TaggingResult, tokens, accuracy, micro, macro, weighted, per_type));
  BoundStruct<PerplexityResult, Report>(module, "PerplexityResult",
                                        "`loss` is the mean cross-entropy of a token, in nats.")
      .members(LOCKSTEP_NAMED_FIELDS(PerplexityResult, tokens, loss, perplexity));
  bind_ranking(BoundStruct<BinaryRankingResult, Report>(
      module, "BinaryRankingResult", "`auroc` is NaN unless both labels occur."));
  BoundStruct<ClassRankingResult, Report>(
      module, "ClassRankingResult",
      "The means are over the classes for which a score is defined. Thresholds are probabilities.")
      .members(LOCKSTEP_NAMED_FIELDS(ClassRankingResult, macro_auroc, macro_average_precision,
                                     weighted_auroc, weighted_average_precision, per_class));
  BoundStruct<MultiLabelResult, Report>(
      module, "MultiLabelResult",
      "`per_sample` is the mean of each sample's scores, over those that have or predict a class.")
      .members(LOCKSTEP_NAMED_FIELDS(MultiLabelResult, samples, subset_accuracy, hamming_loss,
                                     micro, macro, weighted, per_sample, per_class));
  BoundStruct<RegressionResult, Report, RegressionScores>(
      module, "RegressionResult",
      "The scores are means over the outputs, but for `max_error`, which is the largest.")
      .members(LOCKSTEP_NAMED_FIELDS(RegressionResult, samples, per_output));
  BoundStruct<SummaryResult, Report>(module, "SummaryResult", "`sum` and `mean` are weighted.")
      .members(LOCKSTEP_NAMED_FIELDS(SummaryResult, mean, sum, min, max, weight));
}

}  // namespace python
}  // namespace lockstep
