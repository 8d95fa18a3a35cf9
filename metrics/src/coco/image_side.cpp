#include "metrics/src/coco/image_side.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include <fmt/format.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/coco/masks.h"
#include "metrics/src/inputs.h"
#include "metrics/src/metric_state_impl.h"

namespace lockstep::detail::coco {
namespace {

constexpr std::array kFormatNames{"xyxy", "xywh", "cxcywh"};
constexpr std::array kInstanceNames{"box", "mask", "pose"};

bool has_elements(const at::Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0;
}

bool has_elements(const Masks& masks) {
  const auto* dense = std::get_if<at::Tensor>(&masks);
  return dense != nullptr ? has_elements(*dense) : !std::get<std::vector<Mask>>(masks).empty();
}

template <class T>
std::vector<T> on_host(MetricState& state, const at::Tensor& tensor, std::string_view name) {
  require_real(state, tensor, name);
  const auto copy = [](auto values) { return std::vector<T>(values.begin(), values.end()); };
  constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;
  // An image has so few values that ATen's conversion would take most of the time.
  if (tensor.is_cpu() && is_plain(tensor)) {
    if (tensor.scalar_type() == at::kFloat) return copy(elements<float>(tensor));
    if (tensor.scalar_type() == kType) return copy(elements<T>(tensor));
  }
  return copy(elements<T>(tensor.detach().to(at::kCPU, kType).resolve_neg().contiguous()));
}

Box box_around(std::span<const Keypoint> keypoints) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  double left = kInfinity, top = kInfinity, right = -kInfinity, bottom = -kInfinity;
  for (const auto& [x, y, is_labelled] : keypoints) {
    if (!is_labelled) continue;
    left = std::min(left, x), right = std::max(right, x);
    top = std::min(top, y), bottom = std::max(bottom, y);
  }
  return left <= right ? Box{left, top, right - left, bottom - top} : Box{};
}

}  // namespace

ImageSide::ImageSide(MetricState& state, const DetectionOptions& options, std::int64_t image_id,
                     const DetectedBoxes& detected)
    : state_(state), options_(options), image_id_(image_id), is_truth_(false) {
  read(detected);
  attach<double>(detected.scores, "scores",
                 [](Instance& each, double score) { each.score = score; });
}

ImageSide::ImageSide(MetricState& state, const DetectionOptions& options, std::int64_t image_id,
                     const TrueBoxes& truth)
    : state_(state), options_(options), image_id_(image_id), is_truth_(true) {
  read(truth);
  if (!truth.crowd.defined()) return;
  attach<double>(truth.crowd, "crowd flags", [](Instance& each, double flag) {
    if (flag != 0) each.is_crowd = each.is_ignored = true;
  });
}

template <class Side>
void ImageSide::read(const Side& side) {
  const IouType type = options_.iou_type;
  const bool lacks_boxes = !has_elements(side.boxes);
  const bool derives_boxes = type == IouType::bbox && lacks_boxes;
  if (type == IouType::segm || (derives_boxes && has_elements(side.masks))) {
    read_masks(side.masks);
  } else if (type == IouType::keypoints || derives_boxes) {
    read_keypoints(side.keypoints);
  }
  if (type != IouType::bbox && instances_.empty() && has_elements(side.labels)) {
    state_.refuse(fmt::format(
        "expected the {} {} of image {}, got none. Pass them, or choose another iou_type.",
        is_truth_ ? "true" : "detected", type == IouType::segm ? "masks" : "keypoints", image_id_));
  }
  if (type != IouType::segm && !lacks_boxes) read_boxes(side.boxes);

  attach<std::int64_t>(side.labels, "labels", [&](Instance& each, std::int64_t label) {
    each.category = label;
    each.area = type == IouType::segm ? static_cast<double>(each.mask->area())
                                      : each.box.width * each.box.height;
  });
  if (side.areas.defined())
    attach<double>(side.areas, "areas", [](Instance& each, double area) { each.area = area; });
}

void ImageSide::read_masks(const Masks& masks) {
  const auto* dense = std::get_if<at::Tensor>(&masks);
  if (dense != nullptr && has_elements(*dense)) {
    require_real(state_, *dense, "masks");
    if (dense->dim() != 3 || dense->is_floating_point() ||
        !is_mask_size(dense->size(1), dense->size(2))) {
      refuse("masks", "bools or integers [n, height, width], after a threshold", *dense);
    }
    const at::Tensor pixels = dense->to(at::kBool).cpu().contiguous();
    const std::int64_t height = pixels.size(1);
    const std::int64_t width = pixels.size(2);
    for (std::int64_t i = 0; i < pixels.size(0); ++i) {
      masks_.push_back(
          mask_of_pixels(pixels.const_data_ptr<bool>() + i * height * width, height, width));
    }
  }
  for (const Mask& mask : dense != nullptr ? masks_ : std::get<std::vector<Mask>>(masks)) {
    instances_.push_back(options_.iou_type == IouType::segm
                             ? Instance{.mask = &mask}
                             : Instance{.box = std::bit_cast<Box>(mask.box())});
  }
}

void ImageSide::read_keypoints(const at::Tensor& keypoints) {
  if (!has_elements(keypoints)) return;
  const bool are_compared = options_.iou_type == IouType::keypoints;
  const std::int64_t step = keypoints.dim() == 3 && keypoints.size(2) == 2 && !is_truth_ ? 2 : 3;
  const std::int64_t count = keypoints.dim() > 0 ? keypoints.size(0) : 1;
  const std::int64_t points = keypoints.numel() / count / step;
  if ((keypoints.sizes() != at::IntArrayRef{count, points, step} &&
       keypoints.sizes() != at::IntArrayRef{count, points * 3}) ||
      (are_compared && points != std::ssize(options_.sigmas))) {
    refuse("keypoints",
           fmt::format("[n, {}, 3], with a point for each of the sigmas", options_.sigmas.size()),
           keypoints);
  }
  const std::vector<double> numbers = on_host<double>(state_, keypoints, "keypoints");
  keypoints_.reserve(count * points);
  for (std::size_t i = 0; i < numbers.size(); i += step) {
    const bool is_labelled = !is_truth_ || numbers[i + 2] > 0;
    keypoints_.push_back(is_labelled ? Keypoint{numbers[i], numbers[i + 1], true} : Keypoint{});
  }
  for (std::int64_t i = 0; i < count; ++i) {
    const auto own = std::span(keypoints_).subspan(i * points, points);
    Instance& instance = instances_.emplace_back(Instance{.box = box_around(own)});
    if (!are_compared) continue;
    instance.keypoints = own;
    instance.is_ignored = std::ranges::none_of(own, &Keypoint::is_labelled);
  }
}

void ImageSide::read_boxes(const at::Tensor& boxes) {
  const bool sets_count = options_.iou_type == IouType::bbox;
  if (sets_count && boxes.dim() > 0) instances_.resize(boxes.size(0));
  if (boxes.sizes() != at::IntArrayRef{std::ssize(instances_), 4})
    refuse("boxes", sets_count ? "[n, 4]" : fmt::format("[{}, 4]", instances_.size()), boxes);
  const std::vector<double> numbers = on_host<double>(state_, boxes, "boxes");
  const BoxFormat format = options_.box_format;
  for (std::size_t i = 0; i < instances_.size(); ++i) {
    const double* const row = &numbers[4 * i];
    const auto [a, b, c, d] = std::tie(row[0], row[1], row[2], row[3]);
    instances_[i].box = format == BoxFormat::xyxy   ? Box{a, b, c - a, d - b}
                        : format == BoxFormat::xywh ? Box{a, b, c, d}
                                                    : Box{a - c / 2, b - d / 2, c, d};
  }
}

template <class T, class Take>
void ImageSide::attach(const at::Tensor& values, std::string_view name, Take take) {
  if (instances_.empty() && !has_elements(values)) return;
  constexpr bool kIsInteger = std::is_integral_v<T>;
  if (!values.defined() || values.sizes() != at::IntArrayRef{std::ssize(instances_)} ||
      (kIsInteger && values.is_floating_point())) {
    refuse(name, fmt::format("{}[{}]", kIsInteger ? "integers " : "", instances_.size()), values);
  }
  const std::vector<T> numbers = on_host<T>(state_, values, name);
  for (std::size_t i = 0; i < numbers.size(); ++i) take(instances_[i], numbers[i]);
}

void ImageSide::refuse(std::string_view name, std::string_view expected,
                       const at::Tensor& given) const {
  state_.refuse(fmt::format(
      "expected the {} {} of image {} as {}, got {}. Pass one image at a time, with one row for "
      "each {}.",
      is_truth_ ? "true" : "detected", name, image_id_, expected, describe_tensor(given),
      kInstanceNames.at(static_cast<int>(options_.iou_type))));
}

std::string ImageSide::problem_with(const Instance& instance, const Mask* model) const {
  for (const auto& [x, y, is_labelled] : instance.keypoints) {
    if (!std::isfinite(x + y))
      return fmt::format("expected finite keypoints, got ({}, {}). Correct them.", x, y);
  }
  const auto& [x, y, width, height] = instance.box;
  if (!std::isfinite(x + y + width + height) || width < 0 || height < 0) {
    return fmt::format(
        "expected a finite place and a size of 0 or more, got {} x {} at ({}, {}). Check that the "
        "box_format is {}.",
        width, height, x, y, kFormatNames.at(static_cast<int>(options_.box_format)));
  }
  if (const Mask* mask = instance.mask;
      mask != nullptr && model != nullptr &&
      (mask->height() != model->height() || mask->width() != model->width())) {
    return fmt::format(
        "expected {} x {} pixels, as the image's other masks have, got {} x {}. Resize the "
        "detected masks to the true ones.",
        model->height(), model->width(), mask->height(), mask->width());
  }
  if (std::isnan(instance.score))
    return "expected a score, got NaN. Look for a model that has diverged.";
  if (std::isnan(instance.area) || instance.area < 0)
    return fmt::format("expected an area of 0 or more, got {}. Correct it.", instance.area);
  if (!options_.categories.empty() && !options_.categories.contains(instance.category)) {
    return fmt::format(
        "expected one of the listed categories, got the label {}. Map class indices to category "
        "ids.",
        instance.category);
  }
  return {};
}

bool ImageSide::check(const ImageSide& other) const {
  const Mask* const model = other.instances_.empty() ? nullptr : other.instances_.front().mask;
  for (std::size_t i = 0; i < instances_.size(); ++i) {
    const std::string problem = problem_with(instances_[i], model);
    if (problem.empty()) continue;
    set_error(state_, fmt::format("for {} {} {} of image {}, {}", is_truth_ ? "true" : "detected",
                                  kInstanceNames.at(static_cast<int>(options_.iou_type)), i,
                                  image_id_, problem));
    return false;
  }
  return true;
}

std::uint64_t ImageSide::fingerprint() const {
  std::uint64_t hash = instances_.size();
  for (const Instance& each : instances_) {
    auto own = static_cast<std::uint64_t>(each.category) * 2 + (each.is_crowd ? 1 : 0);
    const auto add = [&](auto... numbers) {
      ((own = std::rotl(own * kGoldenStep, 32) + std::bit_cast<std::uint64_t>(numbers)), ...);
    };
    add(each.box.x, each.box.y, each.box.width, each.box.height, each.area, each.score);
    for (const Keypoint& point : each.keypoints) add(point.x, point.y);
    if (each.mask != nullptr) {
      const Edges& edges = MaskAccess::edges(*each.mask);
      for (std::size_t i = 0; i < edges.size(); i += 2)
        add(std::uint64_t{edges[i]} << 32 | edges[i + 1]);
    }
    hash = hash_combine(hash, own);
  }
  return hash;
}

}  // namespace lockstep::detail::coco
