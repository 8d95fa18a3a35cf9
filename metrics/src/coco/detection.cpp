#include <bit>
#include <cmath>

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/detection.h>

#include "comm/internal/util.h"
#include "metrics/src/coco/curves.h"
#include "metrics/src/coco/matching.h"
#include "metrics/src/inputs.h"
#include "metrics/src/metric_state_impl.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;
using namespace detail::coco;

constexpr std::int64_t kMostDetections = 1'000'000;
constexpr std::array kFormatNames{"xyxy", "xywh", "cxcywh"};

template <class Record>
constexpr std::int64_t kWords = sizeof(Record) / sizeof(std::int64_t);

template <class Record>
at::Tensor as_rows(std::span<Record> records) {
  return at::from_blob(records.data(), {std::ssize(records), kWords<Record>}, at::kLong);
}

template <class Record>
std::span<const Record> as_records(const at::Tensor& rows) {
  return {static_cast<const Record*>(rows.const_data_ptr()),
          static_cast<std::size_t>(rows.size(0))};
}

bool has_elements(const at::Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0;
}

/// Turns the tensors of one side of an image into boxes on the host.
struct BoxReader {
  MetricState& state;
  BoxFormat format;
  std::int64_t image_id;
  /// "detected" or "true".
  std::string_view side;

  [[nodiscard]] std::vector<Box> read(const at::Tensor& boxes, const at::Tensor& labels) const {
    const std::int64_t count = has_elements(boxes) && boxes.dim() > 0 ? boxes.size(0) : 0;
    const at::Tensor numbers = on_host(boxes, "boxes", {count, 4}, at::kDouble);
    const at::Tensor categories = on_host(labels, "labels", {count}, at::kLong);
    std::vector<Box> result(count);
    if (count == 0) return result;
    const double* row = numbers.const_data_ptr<double>();
    const auto category = elements<std::int64_t>(categories);
    for (std::int64_t i = 0; i < count; ++i, row += 4) {
      const auto [a, b, c, d] = std::tie(row[0], row[1], row[2], row[3]);
      Box& box = result[i];
      box = format == BoxFormat::xyxy   ? Box{a, b, c - a, d - b}
            : format == BoxFormat::xywh ? Box{a, b, c, d}
                                        : Box{a - c / 2, b - d / 2, c, d};
      box.category = category[i];
      box.area = box.width * box.height;
    }
    return result;
  }

  /// Calls `take(box, value)` with each box's element of `values`.
  template <class Take>
  void attach(std::vector<Box>& boxes, const at::Tensor& values, std::string_view name,
              Take take) const {
    const at::Tensor host = on_host(values, name, {std::ssize(boxes)}, at::kDouble);
    if (boxes.empty()) return;
    const auto numbers = elements<double>(host);
    for (std::size_t i = 0; i < boxes.size(); ++i) take(boxes[i], numbers[i]);
  }

  [[nodiscard]] at::Tensor on_host(const at::Tensor& tensor, std::string_view name,
                                   at::IntArrayRef shape, at::ScalarType dtype) const {
    if (shape[0] == 0 && !has_elements(tensor)) return {};
    if (!tensor.defined() || tensor.sizes() != shape || !at::canCast(tensor.scalar_type(), dtype)) {
      state.refuse(fmt::format(
          "expected the {} {} of image {} as {}[{}], got {}. Pass one image at a time, with one "
          "row for each box.",
          side, name, image_id, dtype == at::kLong ? "integers " : "",
          shape.size() == 2 ? "n, 4" : std::to_string(shape[0]), describe_input(tensor)));
    }
    require_real(state, tensor, name);
    return tensor.detach().to(at::kCPU, dtype).contiguous();
  }

  /// Whether all values are sound. If not, `compute` will say which is not.
  [[nodiscard]] bool check(const std::vector<Box>& boxes,
                           const std::map<std::int64_t, std::string>& categories) const {
    for (std::size_t i = 0; i < boxes.size(); ++i) {
      const Box& box = boxes[i];
      std::string problem;
      if (!std::isfinite(box.x + box.y + box.width + box.height) || box.width < 0 ||
          box.height < 0) {
        problem = fmt::format(
            "expected a finite place and a size of 0 or more, got {} x {} at ({}, {}). Check that "
            "the box_format is {}.",
            box.width, box.height, box.x, box.y, kFormatNames.at(static_cast<int>(format)));
      } else if (std::isnan(box.score)) {
        problem = "expected a score, got NaN. Look for a model that has diverged.";
      } else if (std::isnan(box.area) || box.area < 0) {
        problem = fmt::format("expected an area of 0 or more, got {}. Correct it.", box.area);
      } else if (!categories.empty() && !categories.contains(box.category)) {
        problem = fmt::format(
            "expected one of the listed categories, got the label {}. Map class indices to "
            "category ids.",
            box.category);
      }
      if (problem.empty()) continue;
      set_error(state, fmt::format("for {} box {} of image {}, {}", side, i, image_id, problem));
      return false;
    }
    return true;
  }
};

std::uint64_t fingerprint(const std::vector<Box>& boxes) {
  std::uint64_t hash = boxes.size();
  for (const Box& box : boxes) {
    auto own = static_cast<std::uint64_t>(box.category) * 2 + (box.is_crowd ? 1 : 0);
    for (const double number : {box.x, box.y, box.width, box.height, box.area, box.score}) {
      own = scramble(own) + std::bit_cast<std::uint64_t>(number);
    }
    hash = hash_combine(hash, own);
  }
  return hash;
}

DetectionScores scores_of(const Stats& s) {
  return {s[0], s[1], s[2], s[3], s[4], s[5], {s[6], s[7], s[8]}, s[9], s[10], s[11]};
}

std::string settings_of(const DetectionOptions& options) {
  std::vector<std::int64_t> ids;
  ids.reserve(options.categories.size());
  for (const auto& [id, name] : options.categories) ids.push_back(id);
  return fmt::format("max_detections {}, categories [{}]", fmt::join(options.max_detections, " "),
                     fmt::join(ids, " "));
}

}  // namespace

Detection::Detection(const DetectionOptions& options)
    : Metric("Detection", settings_of(options)), options_(options) {
  std::int64_t least = 1;
  for (const std::int64_t limit : options.max_detections) {
    require_option("Detection", "ascending max_detections, with the next", limit, least,
                   kMostDetections);
    least = limit + 1;
  }
  state().declare("images", Merge::concatenate, at::kLong, {kWords<ImageRecord>});
  state().declare("detections", Merge::concatenate, at::kLong, {kWords<DetectionRecord>});
  state().declare("objects", Merge::concatenate, at::kLong, {kWords<ObjectRecord>});
}

void Detection::update(std::int64_t image_id, const DetectedBoxes& detected,
                       const TrueBoxes& truth) {
  const BoxReader of_detections{state(), options_.box_format, image_id, "detected"};
  std::vector<Box> detections = of_detections.read(detected.boxes, detected.labels);
  of_detections.attach(detections, detected.scores, "scores",
                       [](Box& box, double score) { box.score = score; });

  const BoxReader of_objects{state(), options_.box_format, image_id, "true"};
  std::vector<Box> objects = of_objects.read(truth.boxes, truth.labels);
  if (truth.crowd.defined()) {
    of_objects.attach(objects, truth.crowd, "crowd flags",
                      [](Box& box, double flag) { box.is_crowd = flag != 0; });
  }
  if (truth.areas.defined()) {
    of_objects.attach(objects, truth.areas, "areas",
                      [](Box& box, double area) { box.area = area; });
  }
  if (!of_detections.check(detections, options_.categories) ||
      !of_objects.check(objects, options_.categories))
    return;

  const std::uint64_t content = hash_combine(fingerprint(detections), fingerprint(objects));
  Matches matches =
      match_image(std::move(detections), std::move(objects), options_.max_detections.back());
  ImageRecord image{image_id, content, std::ssize(matches.detections), std::ssize(matches.objects)};
  state().add("images", as_rows(std::span(&image, 1)));
  if (image.detections > 0) state().add("detections", as_rows(std::span(matches.detections)));
  if (image.objects > 0) state().add("objects", as_rows(std::span(matches.objects)));
}

DetectionResult Detection::finish(const Totals& totals) const {
  const auto& limits = options_.max_detections;
  const Evaluation evaluation = evaluate(as_records<ImageRecord>(totals.at("images")),
                                         as_records<DetectionRecord>(totals.at("detections")),
                                         as_records<ObjectRecord>(totals.at("objects")), limits);
  if (evaluation.ambiguous_id) {
    throw_locally(
        "Detection::compute",
        fmt::format("expected each image once, got the id {} twice, with different boxes. "
                    "Use ids that are unique over all ranks, and one update an image.",
                    *evaluation.ambiguous_id));
  }

  DetectionResult result;
  result.images = evaluation.images;
  std::vector<std::string> labels;
  for (const auto& [id, stats] : evaluation.per_category) {
    result.per_class[id] = scores_of(stats);
    const auto name = options_.categories.find(id);
    const bool is_named = name != options_.categories.end() && !name->second.empty();
    labels.push_back(is_named ? name->second : std::to_string(id));
  }
  result.add("images", result.images).set_rows("class", std::move(labels));

  const auto recall_at = [&](int i) { return fmt::format("ar{}", limits[i]); };
  const std::array<std::string, 12> names{"ap",         "ap50",     "ap75",       "ap_small",
                                          "ap_medium",  "ap_large", recall_at(0), recall_at(1),
                                          recall_at(2), "ar_small", "ar_medium",  "ar_large"};
  Stats means{};
  for (std::size_t i = 0; i < means.size(); ++i) {
    std::vector<double> scores;
    scores.reserve(evaluation.per_category.size());
    for (const auto& [id, stats] : evaluation.per_category) scores.push_back(stats[i]);
    means[i] = mean_of_defined(scores);
    result.add(names[i], means[i]).add_column(names[i], scores);
  }
  static_cast<DetectionScores&>(result) = scores_of(means);
  return result;
}

}  // namespace lockstep
