#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/segmentation.h>

#include "comm/internal/collective_call.h"
#include "comm/internal/errors.h"
#include "comm/internal/text.h"
#include "metrics/src/class_counts.h"
#include "metrics/src/mistakes.h"
#include "metrics/src/probabilities.h"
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

bool is_one_logit(const at::Tensor& predictions, const at::Tensor& labels) {
  return predictions.defined() && labels.defined() && predictions.is_floating_point() &&
         labels.dim() > 0 &&
         (predictions.sizes() == labels.sizes() ||
          (predictions.dim() == labels.dim() + 1 && predictions.size(kClassDim) == 1));
}

/// The logits of both classes. That of class 0 is 0, and wins a tie.
at::Tensor with_background(MetricState& state, const at::Tensor& logits, const at::Tensor& labels) {
  require_real(state, logits, "predictions");
  if (logits.dim() == labels.dim() && logits.dim() > 3 && logits.size(kClassDim) == 2) {
    state.refuse(fmt::format(
        "expected labels without a dimension of classes for the logits {}, got {}. Take the "
        "argmax(1) of one-hot labels; for a volume with one logit a voxel, unsqueeze(1) the "
        "logits.",
        describe_tensor(logits), describe_tensor(labels)));
  }
  const at::Tensor own =
      logits.dim() == labels.dim() ? logits.detach().unsqueeze(kClassDim) : logits.detach();
  count_evident_logits(state, own, {});
  return at::cat({at::zeros_like(own), own}, kClassDim);
}

at::Tensor map_labels(const at::Tensor& labels, at::Device device,
                      const std::map<std::int64_t, std::int64_t>& label_map) {
  if (label_map.empty()) return labels;
  at::Tensor table = at::empty({2, std::ssize(label_map)}, at::kLong);
  std::ranges::copy(std::views::keys(label_map), table[0].data_ptr<std::int64_t>());
  std::ranges::copy(std::views::values(label_map), table[1].data_ptr<std::int64_t>());
  table = send_to(device, at::kLong, table);
  const at::Tensor given = send_to(device, at::kLong, labels).contiguous();
  const at::Tensor place = at::searchsorted(table[0], given).clamp_max_(table.size(1) - 1);
  return at::where(table[0].take(place).eq(given), table[1].take(place), given);
}

/// Masks that are saved as images have 255 for the foreground, which is also the usual
/// ignore_index.
void warn_if_foreground_is_ignored(const ClassSummary& summary,
                                   const SegmentationOptions& options) {
  if (options.ignore_index != 255 || options.reduce_labels || options.label_map.contains(255) ||
      summary.micro.support == 0 || summary.per_class.front().support < summary.micro.support) {
    return;
  }
  advise(
      "warning: every pixel that Segmentation scored has the label 0. If the masks are of 0 and "
      "255, their foreground was ignored: map 255 to 1 with the option `label_map`.");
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
             fmt::format("num_classes {}, ignore_index {}, reduce_labels {}, align_corners {}, "
                         "label_map {}",
                         options.num_classes, describe_option(options.ignore_index),
                         options.reduce_labels, options.align_corners, options.label_map)),
      options_(options) {
  if (options.num_classes == 1) {
    throw_locally("Segmentation",
                  "expected num_classes from 2, got 1. The background is a class, so set it to 2 "
                  "for a model with one logit a pixel.");
  }
  require_option("Segmentation", "num_classes", options.num_classes, 2, kMostClasses);
  declare_class_counts(state(), options.num_classes);
  declare_logit_check(state());
  declare_mistakes(state());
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
  if (classes == 2 && is_one_logit(predictions, labels))
    return update(with_background(state(), predictions, labels), labels);
  const bool interpolates = needs_interpolation(predictions, labels);
  // All but the resolution is checked alike, on a stand-in that has no memory.
  require_predictions(state(), interpolates ? at_resolution_of(labels, predictions) : predictions,
                      labels, classes, kClassDim);
  if (labels.numel() == 0) return;
  look_for_one_hot_rows(state(), predictions, labels, classes, kClassDim);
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
  const at::Tensor mapped = map_labels(labels, device, options_.label_map);
  const Labels truth = options_.reduce_labels
                           ? take_reduced_labels(state(), mapped, device, options_)
                           : take_labels(state(), mapped, device, classes, options_.ignore_index);
  if (interpolates) return count_upsampled(state(), predictions, truth, options_.align_corners);
  count_classes(state(), take_predictions(state(), predictions, truth, classes, kClassDim), truth);
}

SegmentationResult Segmentation::finish(const Totals& totals) const {
  using Class = SegmentationResult::Class;
  refuse_one_hot_rows("Segmentation", totals, kClassDim);
  const ClassSummary summary = summarize_classes(totals);
  warn_if_foreground_is_ignored(summary, options_);
  warn_unless_logits("Segmentation", totals, "Pass the logits, or the classes as integers.");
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
