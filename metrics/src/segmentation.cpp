#include <fmt/format.h>

#include <lockstep/segmentation.h>

#include "comm/internal/util.h"
#include "metrics/src/class_counts.h"
#include "metrics/src/scoring.h"
#include "metrics/src/upsampled_counts.h"

namespace lockstep {
namespace {

using namespace detail;

constexpr int kClassDim = 1;

bool is_class(std::int64_t label, const SegmentationOptions& options) {
  return label >= 0 && label < options.num_classes;
}

bool needs_interpolation(const at::Tensor& logits, const at::Tensor& labels) {
  return logits.defined() && labels.defined() && logits.is_floating_point() && logits.dim() == 4 &&
         labels.dim() == 3 && logits.numel() > 0 &&
         logits.sizes().slice(2) != labels.sizes().slice(1);
}

at::Tensor at_resolution_of(const at::Tensor& labels, const at::Tensor& logits) {
  return logits.narrow(2, 0, 1).narrow(3, 0, 1).expand({-1, -1, labels.size(1), labels.size(2)});
}

Labels take_reduced_labels(MetricState& state, const at::Tensor& labels, at::Device device,
                           const SegmentationOptions& options) {
  const at::Tensor given = send_to(device, at::kLong, labels);
  const at::Tensor lowered = given.sub(1);
  const at::Tensor wanted = not_ignored(lowered, options.ignore_index).logical_and_(given.ne(0));
  // A file's 255 stays ignored, and does not become the class 254.
  if (options.ignore_index && !is_class(*options.ignore_index - 1, options)) {
    wanted.logical_and_(given.ne(*options.ignore_index));
  }
  const at::Tensor counts =
      given.gt(0).logical_and_(given.le(options.num_classes)).logical_and_(wanted);
  state.flag(wanted.logical_xor(counts), given,
             fmt::format("labels from 0 to {} before reduce_labels, or the ignore_index {}",
                         options.num_classes, describe_option(options.ignore_index)),
             "Correct the labels, num_classes or the ignore_index.");
  return {lowered.mul(counts), counts};
}

}  // namespace

Segmentation::Segmentation(const SegmentationOptions& options)
    : Metric("Segmentation",
             fmt::format("num_classes {}, ignore_index {}, reduce_labels {}, align_corners {}",
                         options.num_classes, describe_option(options.ignore_index),
                         options.reduce_labels, options.align_corners)),
      options_(options) {
  require_option("Segmentation", "num_classes", options.num_classes, 2, kMostClasses);
  declare_class_counts(state(), options.num_classes);
  if (options.ignore_index && is_class(*options.ignore_index, options)) {
    advise(fmt::format(
        "warning: Segmentation's ignore_index {0} is also one of its {1} classes. No pixel of "
        "class {0} will be scored, and predicting it anywhere gives it an IoU of 0. Choose an "
        "ignore_index outside the classes; to drop a background of 0, set reduce_labels.",
        *options.ignore_index, options.num_classes));
  }
}

void Segmentation::update(const at::Tensor& predictions, const at::Tensor& labels) {
  const std::int64_t classes = options_.num_classes;
  const bool interpolates = needs_interpolation(predictions, labels);
  // All but the resolution is checked alike, on a stand-in that has no memory.
  require_predictions(state(), interpolates ? at_resolution_of(labels, predictions) : predictions,
                      labels, classes, kClassDim);
  if (labels.numel() == 0) return;
  const at::Device device = predictions.device();
  // Each pixel has some 64 bytes of temporaries, which must not grow with the batch.
  constexpr std::int64_t kMostPixels = kGpuScratchBytes / 2 / 64;
  if (!device.is_cpu() && labels.numel() > kMostPixels && labels.size(0) > 1) {
    const std::int64_t step =
        std::max<std::int64_t>(kMostPixels / (labels.numel() / labels.size(0)), 1);
    for (std::int64_t first = 0; first < labels.size(0); first += step)
      update(predictions.slice(0, first, first + step), labels.slice(0, first, first + step));
    return;
  }
  const Labels truth = options_.reduce_labels
                           ? take_reduced_labels(state(), labels, device, options_)
                           : take_labels(state(), labels, device, classes, options_.ignore_index);
  if (interpolates) return count_upsampled(state(), predictions, truth, options_.align_corners);
  count_classes(state(), take_predictions(state(), predictions, truth, classes, kClassDim), truth);
}

SegmentationResult Segmentation::finish(const Totals& totals) const {
  using Class = SegmentationResult::Class;
  const ClassSummary summary = summarize_classes(totals);
  SegmentationResult result;
  for (const ClassScores& counts : summary.per_class) {
    result.per_class.push_back(
        {.iou = ratio(counts.correct, counts.support + counts.predicted - counts.correct),
         .dice = counts.f1,
         .accuracy = ratio(counts.correct, counts.support),
         .pixels = counts.support});
  }
  const std::vector<double> ious = column(result.per_class, &Class::iou);
  const std::vector<double> dices = column(result.per_class, &Class::dice);
  const std::vector<double> accuracies = column(result.per_class, &Class::accuracy);
  result.pixels = summary.micro.support;
  result.mean_iou = mean_of_defined(ious);
  result.mean_dice = mean_of_defined(dices);
  result.mean_accuracy = mean_of_defined(accuracies);
  result.overall_accuracy = ratio(summary.micro.correct, result.pixels);

  result.add("pixels", result.pixels)
      .add("mean_iou", result.mean_iou)
      .add("mean_dice", result.mean_dice)
      .add("mean_accuracy", result.mean_accuracy)
      .add("overall_accuracy", result.overall_accuracy)
      .set_rows("class", numbered(result.per_class.size()))
      .add_column("iou", ious)
      .add_column("dice", dices)
      .add_column("accuracy", accuracies)
      .add_column("pixels", column(result.per_class, &Class::pixels));
  return result;
}

}  // namespace lockstep
