#include <algorithm>
#include <cmath>
#include <cstring>

#include <ATen/EmptyTensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/detection.h>

#include "comm/internal/errors.h"
#include "comm/internal/hash.h"
#include "metrics/src/coco/curves.h"
#include "metrics/src/coco/image_side.h"
#include "metrics/src/coco/matching.h"
#include "metrics/src/inputs.h"
#include "metrics/src/metric_state_impl.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;
using namespace detail::coco;

template <class Record>
constexpr std::int64_t kWords = sizeof(Record) / sizeof(std::int64_t);

template <class Record>
void keep_records(MetricState& state, std::string_view name, std::span<Record> records) {
  if (records.empty() || is_filler()) return;
  const at::Tensor& rows =
      parts_of(state, name)
          .emplace_back(at::detail::empty_cpu({std::ssize(records), kWords<Record>}, at::kLong));
  std::memcpy(rows.data_ptr(), records.data(), records.size_bytes());
}

template <class Record>
std::span<const Record> as_records(const at::Tensor& rows) {
  return {static_cast<const Record*>(rows.const_data_ptr()),
          static_cast<std::size_t>(rows.size(0))};
}

std::array<std::int64_t, 3> limits_of(const DetectionOptions& options) {
  if (options.iou_type != IouType::keypoints) return options.max_detections;
  return {options.max_poses, options.max_poses, options.max_poses};
}

DetectionScores scores_of(const Stats& s) {
  return {s[0], s[1], s[2], s[3], s[4], s[5], {s[6], s[7], s[8]}, s[9], s[10], s[11], s[12], s[13]};
}

/// The name of each of the `Stats` that pycocotools prints, and else an empty one.
std::array<std::string, std::tuple_size_v<Stats>> names_of(const DetectionOptions& options) {
  if (options.iou_type == IouType::keypoints) {
    return {"ap", "ap50", "ap75", "",          "ap_medium", "ap_large", "",
            "",   "ar",   "",     "ar_medium", "ar_large",  "ar50",     "ar75"};
  }
  const auto& limits = options.max_detections;
  const auto recall_at = [&](int i) {
    return i > 0 && limits[i] == limits[i - 1] ? "" : fmt::format("ar{}", limits[i]);
  };
  return {"ap",         "ap50",       "ap75",       "ap_small", "ap_medium", "ap_large",
          recall_at(0), recall_at(1), recall_at(2), "ar_small", "ar_medium", "ar_large"};
}

std::string settings_of(const DetectionOptions& options) {
  constexpr std::array kTypes{"bbox", "segm", "keypoints"};
  const bool has_sigmas = options.iou_type == IouType::keypoints;
  return fmt::format("iou_type {}, max_detections {}, categories [{}]{}",
                     kTypes.at(static_cast<int>(options.iou_type)),
                     fmt::join(limits_of(options), " "),
                     fmt::join(std::views::keys(options.categories), " "),
                     has_sigmas ? fmt::format(", sigmas {}", fmt::join(options.sigmas, " ")) : "");
}

}  // namespace

Detection::Detection(const DetectionOptions& options)
    : Metric("Detection", settings_of(options)), options_(options) {
  const auto limits = limits_of(options);
  if (limits.front() < 0 || !std::ranges::is_sorted(limits)) {
    throw_locally("Detection",
                  fmt::format("expected ascending max_detections, and max_poses, of 0 or more, got "
                              "{} and {}. Set them in the options.",
                              options.max_detections, options.max_poses));
  }
  if (options.sigmas.empty() ||
      !std::ranges::all_of(options.sigmas, [](double s) { return s > 0 && std::isfinite(s); })) {
    throw_locally("Detection", fmt::format("expected a sigma above 0 for each keypoint, got {}. "
                                           "Set them in the options.",
                                           options.sigmas));
  }
  state().declare("images", Merge::concatenate, at::kLong, {kWords<ImageRecord>});
  state().declare("detections", Merge::concatenate, at::kLong, {kWords<DetectionRecord>});
  state().declare("objects", Merge::concatenate, at::kLong, {kWords<ObjectRecord>});
}

void Detection::update(std::int64_t image_id, const DetectedBoxes& detected,
                       const TrueBoxes& truth) {
  const ImageSide detections(state(), options_, image_id, detected);
  const ImageSide objects(state(), options_, image_id, truth);
  if (!detections.check(objects) || !objects.check(objects)) return;

  Matches matches = match_image(detections.instances(), objects.instances(), limits_of(options_),
                                options_.sigmas);
  ImageRecord image{image_id, hash_combine(detections.fingerprint(), objects.fingerprint()),
                    std::ssize(matches.detections), std::ssize(matches.objects)};
  keep_records(state(), "images", std::span(&image, 1));
  keep_records(state(), "detections", std::span(matches.detections));
  keep_records(state(), "objects", std::span(matches.objects));
}

DetectionResult Detection::finish(const Totals& totals) const {
  const Evaluation evaluation = evaluate(as_records<ImageRecord>(totals.at("images")),
                                         as_records<DetectionRecord>(totals.at("detections")),
                                         as_records<ObjectRecord>(totals.at("objects")));
  DetectionResult result;
  result.images = evaluation.images;
  std::vector<std::string> labels;
  std::vector<BestThreshold> best;
  for (const auto& [id, scores] : evaluation.per_category) {
    result.per_class[id] = scores_of(scores.stats);
    result.curves[id] = {tensor_of(scores.precision).view({kThresholds, kRecallPoints}),
                         tensor_of(scores.scores).view({kThresholds, kRecallPoints}), scores.best};
    best.push_back(scores.best);
    const auto name = options_.categories.find(id);
    const bool is_named = name != options_.categories.end() && !name->second.empty();
    labels.push_back(is_named ? name->second : std::to_string(id));
  }
  result.add("images", result.images).set_rows("class", std::move(labels));

  const auto names = names_of(options_);
  Stats means{};
  for (std::size_t i = 0; i < means.size(); ++i) {
    std::vector<double> values;
    values.reserve(evaluation.per_category.size());
    for (const auto& [id, scores] : evaluation.per_category) values.push_back(scores.stats[i]);
    means[i] = mean_of_defined(values);
    if (!names[i].empty()) result.add(names[i], means[i]).add_column(names[i], values);
  }
  result.add_column("best_threshold", column(best, &BestThreshold::threshold))
      .add_column("best_f1", column(best, &BestThreshold::f1));
  static_cast<DetectionScores&>(result) = scores_of(means);
  return result;
}

}  // namespace lockstep
