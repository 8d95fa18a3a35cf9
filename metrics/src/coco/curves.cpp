#include "metrics/src/coco/curves.h"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <vector>

#include "metrics/src/scoring.h"

namespace lockstep::detail::coco {
namespace {

constexpr int kRecallPoints = 101;

struct Category {
  std::array<std::int64_t, kAreas> objects{};
  /// By image id, until they are sorted.
  std::vector<DetectionRecord> detections;
};

struct Image {
  std::int64_t id;
  std::uint64_t fingerprint;
  std::span<const DetectionRecord> detections;
  std::span<const ObjectRecord> objects;
};

template <class Visit>
void for_each_bit(std::uint64_t mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

/// For each lane, the precision at each of its hits. Between hits it only falls.
std::array<std::vector<double>, kLanes> precisions_at_hits(const Category& category) {
  std::array<std::vector<double>, kLanes> precisions;
  std::array<std::int64_t, kLanes> misses{};
  // Most detections miss at every threshold, which takes one count and not ten.
  std::array<std::int64_t, kAreas> clean_misses{};
  for (const DetectionRecord& detection : category.detections) {
    const std::uint64_t all_misses = detection.misses;
    for (int area = 0; area < kAreas; ++area) {
      const std::uint64_t missed = all_misses >> (area * kThresholds) & kAllThresholds;
      const bool is_clean = missed == kAllThresholds;
      clean_misses[area] += is_clean ? 1 : 0;
      for_each_bit(is_clean ? 0 : missed,
                   [&](int threshold) { ++misses[area * kThresholds + threshold]; });
    }
    for_each_bit(detection.hits, [&](int lane) {
      const std::int64_t hits = std::ssize(precisions[lane]) + 1;
      precisions[lane].push_back(
          ratio(hits, hits + misses[lane] + clean_misses[lane / kThresholds]));
    });
  }
  return precisions;
}

/// The mean, over the recalls 0, 0.01, ... 1, of the best precision at that recall or beyond.
double average_precision(std::vector<double>& precisions, std::int64_t objects) {
  if (objects == 0) return kUndefined;
  for (std::size_t i = precisions.size(); i > 1; --i) {
    precisions[i - 2] = std::max(precisions[i - 2], precisions[i - 1]);
  }
  double sum = 0;
  std::size_t hit = 0;
  for (int point = 0; point < kRecallPoints; ++point) {
    // A product and not a quotient, to round as NumPy's linspace does.
    const double recall = point * (1.0 / (kRecallPoints - 1));
    while (hit < precisions.size() && ratio(hit + 1, objects) < recall) ++hit;
    if (hit < precisions.size()) sum += precisions[hit];
  }
  return sum / kRecallPoints;
}

Stats stats_of(Category& category, const std::array<std::int64_t, 3>& limits) {
  std::ranges::stable_sort(category.detections, std::greater(), &DetectionRecord::score);
  auto precisions = precisions_at_hits(category);
  std::array<double, kLanes> lane_ap{};
  std::array<double, kAreas> ap{};
  std::array<double, kAreas> ar{};
  for (int area = 0; area < kAreas; ++area) {
    std::size_t hits = 0;
    for (int lane = area * kThresholds; lane < (area + 1) * kThresholds; ++lane) {
      lane_ap[lane] = average_precision(precisions[lane], category.objects[area]);
      ap[area] += lane_ap[lane];
      hits += precisions[lane].size();
    }
    ap[area] /= kThresholds;
    ar[area] = ratio(hits, category.objects[area] * kThresholds);
  }
  const auto recall_within = [&](std::int64_t limit) {
    std::int64_t hits = 0;
    for (const DetectionRecord& detection : category.detections) {
      if (detection.hits != 0 && static_cast<std::int64_t>(detection.place) < limit) {
        hits += std::popcount(detection.hits & kAllThresholds);
      }
    }
    return ratio(hits, category.objects[0] * kThresholds);
  };
  constexpr int kIou50 = 0;
  constexpr int kIou75 = 5;
  return {ap[0],
          lane_ap[kIou50],
          lane_ap[kIou75],
          ap[1],
          ap[2],
          ap[3],
          recall_within(limits[0]),
          recall_within(limits[1]),
          ar[0],
          ar[1],
          ar[2],
          ar[3]};
}

}  // namespace

Evaluation evaluate(std::span<const ImageRecord> images,
                    std::span<const DetectionRecord> detections,
                    std::span<const ObjectRecord> objects,
                    const std::array<std::int64_t, 3>& limits) {
  std::vector<Image> by_id;
  by_id.reserve(images.size());
  for (const ImageRecord& image : images) {
    by_id.push_back({image.id, image.fingerprint, detections.first(image.detections),
                     objects.first(image.objects)});
    detections = detections.subspan(image.detections);
    objects = objects.subspan(image.objects);
  }
  std::ranges::sort(by_id, {}, &Image::id);
  Evaluation evaluation;
  const auto clash = std::ranges::adjacent_find(by_id, [](const Image& a, const Image& b) {
    return a.id == b.id && a.fingerprint != b.fingerprint;
  });
  if (clash != by_id.end()) {
    evaluation.ambiguous_id = clash->id;
    return evaluation;
  }
  by_id.erase(std::ranges::unique(by_id, {}, &Image::id).begin(), by_id.end());
  evaluation.images = std::ssize(by_id);

  std::unordered_map<std::int64_t, Category> categories;
  for (const Image& image : by_id) {
    for (const ObjectRecord& object : image.objects) {
      Category& category = categories[object.category];
      for_each_bit(object.areas, [&](int area) { ++category.objects[area]; });
    }
  }
  for (const Image& image : by_id) {
    for (const DetectionRecord& detection : image.detections) {
      const auto category = categories.find(detection.category);
      if (category != categories.end()) category->second.detections.push_back(detection);
    }
  }
  for (auto& [id, category] : categories) evaluation.per_category[id] = stats_of(category, limits);
  return evaluation;
}

}  // namespace lockstep::detail::coco
