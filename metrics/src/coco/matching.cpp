#include "metrics/src/coco/matching.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "metrics/src/coco/masks.h"

namespace lockstep::detail::coco {
namespace {

/// No pair matches below this.
constexpr double kLeastOverlap = 0.5;

double iou_of(double shared, double found, double object, bool is_crowd) {
  return shared > 0 ? shared / (is_crowd ? found : found + object - shared) : 0;
}

double iou_of(const Box& found, const Box& object, bool is_crowd) {
  const double width =
      std::min(found.x + found.width, object.x + object.width) - std::max(found.x, object.x);
  const double height =
      std::min(found.y + found.height, object.y + object.height) - std::max(found.y, object.y);
  return iou_of(std::max(width, 0.0) * std::max(height, 0.0), found.width * found.height,
                object.width * object.height, is_crowd);
}

double iou_of(const Mask& found, const Mask& object, bool is_crowd) {
  const auto with = [&](std::int64_t shared) {
    return iou_of(static_cast<double>(shared), static_cast<double>(found.area()),
                  static_cast<double>(object.area()), is_crowd);
  };
  if (with(std::min(found.area(), object.area())) < kLeastOverlap) return 0;
  return with(shared_pixels(found, object));
}

/// How far `place` is outside a side of a box that is lengthened by itself at both ends.
double distance_beyond(double place, double start, double length) {
  return std::max(start - length - place, 0.0) + std::max(place - (start + 2 * length), 0.0);
}

double oks_of(const Instance& found, const Instance& object, std::span<const double> sigmas) {
  const auto labelled = std::ranges::count_if(object.keypoints, &Keypoint::is_labelled);
  const auto points = static_cast<double>(labelled > 0 ? labelled : std::ssize(sigmas));
  const double scale = object.area + std::numeric_limits<double>::epsilon();
  const Box& box = object.box;
  double sum = 0;
  double unseen = points;
  for (std::size_t i = 0; i < sigmas.size(); ++i) {
    const Keypoint& point = found.keypoints[i];
    const Keypoint& truth = object.keypoints[i];
    if (labelled > 0 && !truth.is_labelled) continue;
    const double dx = labelled > 0 ? point.x - truth.x : distance_beyond(point.x, box.x, box.width);
    const double dy =
        labelled > 0 ? point.y - truth.y : distance_beyond(point.y, box.y, box.height);
    const double error = (dx * dx + dy * dy) / (8 * sigmas[i] * sigmas[i] * scale);
    // Beyond this, the term is lost in the rounding of any sum that matters.
    if (error < 40) sum += std::exp(-error);
    if (sum + --unseen < kLeastOverlap * points) return 0;
  }
  return sum / points;
}

/// The IoU of boxes or masks, which with a crowd is the share of the detection that lies inside; or
/// the similarity (OKS) of keypoints. One that is below `kLeastOverlap` may be given as 0.
double overlap_of(const Instance& found, const Instance& object, std::span<const double> sigmas) {
  if (object.mask != nullptr) return iou_of(*found.mask, *object.mask, object.is_crowd);
  if (!object.keypoints.empty()) return oks_of(found, object, sigmas);
  return iou_of(found.box, object.box, object.is_crowd);
}

/// Rounded as NumPy's linspace rounds them, since an IoU can fall exactly on one.
constexpr std::array<double, kThresholds> kLeastIou = [] {
  std::array<double, kThresholds> thresholds{};
  for (int i = 0; i < kThresholds; ++i)
    thresholds[i] = i * ((0.95 - 0.5) / (kThresholds - 1)) + 0.5;
  thresholds.back() = 0.95;
  return thresholds;
}();

/// The ranges share their ends, so an area can be both small and medium.
std::uint64_t ranges_of(double area) {
  constexpr double kSmall = 32 * 32;
  constexpr double kMedium = 96 * 96;
  constexpr double kLargest = 1e10;
  if (area > kLargest) return 0;
  // Without branches, since sizes come in no order.
  const auto bit = [](bool is_set) { return static_cast<std::uint64_t>(is_set); };
  return 1 | bit(area <= kSmall) << 1 | (bit(area >= kSmall) & bit(area <= kMedium)) << 2 |
         bit(area >= kMedium) << 3;
}

/// The first lane of each of these area ranges.
constexpr std::uint64_t first_lanes(std::uint64_t ranges) {
  std::uint64_t lanes = 0;
  for (int range = 0; range < kAreas; ++range)
    lanes |= (ranges >> range & 1) << (range * kThresholds);
  return lanes;
}

std::uint64_t lanes_of(double area) {
  return first_lanes(ranges_of(area)) * kAllThresholds;
}

std::uint64_t lanes_reached_by(double iou) {
  int reached = 0;
  for (const double least : kLeastIou) reached += static_cast<int>(iou >= least);
  return first_lanes((1U << kAreas) - 1) * ((1U << reached) - 1);
}

/// Hands out the objects of one category, in all lanes at once.
class Matcher {
 public:
  explicit Matcher(std::span<const double> sigmas) : sigmas_(sigmas) {}

  void start(std::span<const Instance* const> objects) {
    targets_.clear();
    for (const Instance* object : objects) {
      targets_.push_back({object, object->is_ignored ? 0 : lanes_of(object->area), 0});
    }
  }

  /// Call it for the best detection first.
  DetectionRecord match(const Instance& found) {
    if (targets_.empty()) return {found.score, found.category, 0, lanes_of(found.area), 0};
    candidates_.clear();
    for (Target& target : targets_) {
      const double iou = overlap_of(found, *target.object, sigmas_);
      if (iou >= kLeastOverlap) candidates_.emplace_back(iou, &target);
    }
    // The closest object first, and of two that are as close, the later.
    std::ranges::sort(candidates_, std::greater());

    std::uint64_t matched = 0;
    const auto claim = [&](bool counted) {
      for (const auto& [iou, target] : candidates_) {
        const std::uint64_t lanes = lanes_reached_by(iou) & ~matched & ~target->taken &
                                    (counted ? target->counts : ~target->counts);
        matched |= lanes;
        if (!target->object->is_crowd) target->taken |= lanes;
      }
    };
    claim(/*counted=*/true);
    DetectionRecord record{found.score, found.category, matched, 0, 0};
    // An object that does not count in a lane still keeps a detection from being a false alarm.
    claim(/*counted=*/false);
    record.misses = lanes_of(found.area) & ~matched;
    return record;
  }

 private:
  struct Target {
    const Instance* object;
    std::uint64_t counts;
    std::uint64_t taken;
  };

  std::span<const double> sigmas_;
  std::vector<Target> targets_;
  std::vector<std::pair<double, Target*>> candidates_;
};

/// By category, then the best first, and then in their own order.
std::vector<const Instance*> ranked(std::span<const Instance> instances) {
  std::vector<const Instance*> order;
  order.reserve(instances.size());
  for (const Instance& instance : instances) order.push_back(&instance);
  std::ranges::sort(order, [](const Instance* a, const Instance* b) {
    if (a->category != b->category) return a->category < b->category;
    return a->score != b->score ? a->score > b->score : a < b;
  });
  return order;
}

}  // namespace

Matches match_image(std::span<const Instance> detections, std::span<const Instance> objects,
                    const std::array<std::int64_t, 3>& limits, std::span<const double> sigmas) {
  Matches matches;
  for (const Instance& object : objects) {
    if (!object.is_ignored) matches.objects.push_back({object.category, ranges_of(object.area)});
  }
  matches.detections.reserve(detections.size());
  const std::vector<const Instance*> targets = ranked(objects);
  Matcher matcher(sigmas);
  const Instance* previous = nullptr;
  std::int64_t place = 0;
  for (const Instance* found : ranked(detections)) {
    if (previous == nullptr || found->category != previous->category) {
      matcher.start(std::ranges::equal_range(targets, found->category, {}, &Instance::category));
      place = 0;
    }
    previous = found;
    if (place >= limits.back()) continue;
    matches.detections.emplace_back(matcher.match(*found)).first_limit =
        std::ranges::upper_bound(limits, place++) - limits.begin();
  }
  return matches;
}

}  // namespace lockstep::detail::coco
