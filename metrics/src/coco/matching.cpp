#include "metrics/src/coco/matching.h"

#include <algorithm>
#include <array>
#include <span>

namespace lockstep::detail::coco {
namespace {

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
  return 1U | (area <= kSmall ? 2U : 0U) | (area >= kSmall && area <= kMedium ? 4U : 0U) |
         (area >= kMedium ? 8U : 0U);
}

std::uint64_t lanes_of(double area) {
  const std::uint64_t ranges = ranges_of(area);
  std::uint64_t lanes = 0;
  for (int range = 0; range < kAreas; ++range) {
    if ((ranges >> range & 1) != 0) lanes |= kAllThresholds << (range * kThresholds);
  }
  return lanes;
}

std::uint64_t lanes_reached_by(double iou) {
  std::uint64_t thresholds = 0;
  for (int i = 0; i < kThresholds && iou >= kLeastIou[i]; ++i) thresholds |= 1U << i;
  std::uint64_t lanes = 0;
  for (int range = 0; range < kAreas; ++range) lanes |= thresholds << (range * kThresholds);
  return lanes;
}

/// With a crowd, it is the share of the detection that lies inside.
double iou_of(const Box& found, const Box& object) {
  const double width =
      std::min(found.x + found.width, object.x + object.width) - std::max(found.x, object.x);
  const double height =
      std::min(found.y + found.height, object.y + object.height) - std::max(found.y, object.y);
  if (width <= 0 || height <= 0) return 0;
  const double shared = width * height;
  const double own = found.width * found.height;
  return shared / (object.is_crowd ? own : own + object.width * object.height - shared);
}

/// Hands out the objects of one category, in all lanes at once.
class Matcher {
 public:
  void start(std::span<const Box> objects) {
    targets_.clear();
    for (const Box& object : objects) {
      targets_.push_back({&object, object.is_crowd ? 0 : lanes_of(object.area), 0});
    }
  }

  /// Call it for the best detection first.
  DetectionRecord match(const Box& found) {
    candidates_.clear();
    for (Target& target : targets_) {
      const double iou = iou_of(found, *target.box);
      if (iou >= kLeastIou.front()) candidates_.emplace_back(iou, &target);
    }
    // The closest object first, and of two that are as close, the later.
    std::ranges::sort(candidates_, std::greater());

    std::uint64_t matched = 0;
    const auto claim = [&](bool counted) {
      for (const auto& [iou, target] : candidates_) {
        const std::uint64_t lanes = lanes_reached_by(iou) & ~matched & ~target->taken &
                                    (counted ? target->counts : ~target->counts);
        matched |= lanes;
        if (!target->box->is_crowd) target->taken |= lanes;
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
    const Box* box;
    std::uint64_t counts;
    std::uint64_t taken;
  };

  std::vector<Target> targets_;
  std::vector<std::pair<double, Target*>> candidates_;
};

}  // namespace

Matches match_image(std::vector<Box> detections, std::vector<Box> objects, std::int64_t limit) {
  std::ranges::stable_sort(objects, {}, &Box::category);
  std::ranges::stable_sort(detections, [](const Box& a, const Box& b) {
    return a.category != b.category ? a.category < b.category : a.score > b.score;
  });

  Matches matches;
  for (const Box& object : objects) {
    if (!object.is_crowd) matches.objects.push_back({object.category, ranges_of(object.area)});
  }
  matches.detections.reserve(detections.size());
  Matcher matcher;
  std::int64_t place = 0;
  for (std::size_t i = 0; i < detections.size(); ++i, ++place) {
    const Box& found = detections[i];
    if (i == 0 || found.category != detections[i - 1].category) {
      matcher.start(std::ranges::equal_range(objects, found.category, {}, &Box::category));
      place = 0;
    }
    if (place < limit) matches.detections.emplace_back(matcher.match(found)).place = place;
  }
  return matches;
}

}  // namespace lockstep::detail::coco
