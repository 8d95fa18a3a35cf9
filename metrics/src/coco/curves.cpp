#include "metrics/src/coco/curves.h"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <vector>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "metrics/src/kernels/threads.h"
#include "metrics/src/radix_sort.h"
#include "metrics/src/scoring.h"

namespace lockstep::detail::coco {
namespace {

struct Category {
  std::array<std::int64_t, kAreas> objects{};
  /// By image id.
  std::vector<const DetectionRecord*> detections;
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

/// The best first, and equal ones in the order that they had.
std::vector<DetectionRecord> ranked(const std::vector<const DetectionRecord*>& detections) {
  std::vector<std::pair<std::uint64_t, const DetectionRecord*>> order;
  order.reserve(detections.size());
  for (const DetectionRecord* each : detections) order.emplace_back(~sort_key(each->score), each);
  radix_sort(order, [](const auto& entry) { return entry.first; });
  std::vector<DetectionRecord> records;
  records.reserve(order.size());
  for (const auto& [key, each] : order) records.push_back(*each);
  return records;
}

struct Hit {
  double score;
  double precision;
};

/// Each lane's hits, the best first. Between them, precision only falls.
std::array<std::vector<Hit>, kLanes> hits_of(const std::vector<DetectionRecord>& detections) {
  std::array<std::vector<Hit>, kLanes> hits;
  std::array<std::int64_t, kLanes> misses{};
  // Most detections miss at every threshold, which takes one count and not ten.
  std::array<std::int64_t, kAreas> clean_misses{};
  for (const DetectionRecord& detection : detections) {
    std::uint64_t other_misses = detection.misses;
    for (int area = 0; area < kAreas; ++area) {
      const std::uint64_t lanes = kAllThresholds << (area * kThresholds);
      const auto is_clean = static_cast<std::int64_t>((other_misses & lanes) == lanes);
      clean_misses[area] += is_clean;
      other_misses ^= lanes * is_clean;
    }
    for_each_bit(other_misses, [&](int lane) { ++misses[lane]; });
    for_each_bit(detection.hits, [&](int lane) {
      const std::int64_t count = std::ssize(hits[lane]) + 1;
      hits[lane].push_back(
          {detection.score, ratio(count, count + misses[lane] + clean_misses[lane / kThresholds])});
    });
  }
  return hits;
}

/// For the recalls 0, 0.01, ... 1: the hit that reaches it, with the best precision from there on.
std::array<Hit, kRecallPoints> curve_of(std::vector<Hit>& hits, std::int64_t objects) {
  for (std::size_t i = hits.size(); i > 1; --i)
    hits[i - 2].precision = std::max(hits[i - 2].precision, hits[i - 1].precision);
  std::array<Hit, kRecallPoints> curve{};
  for (int point = 0; point < kRecallPoints; ++point) {
    // A product and not a quotient, to round as NumPy's linspace does.
    const double recall = point * (1.0 / (kRecallPoints - 1));
    std::int64_t needed = std::max<std::int64_t>(objects * point / (kRecallPoints - 1), 1);
    while (ratio(needed, objects) < recall) ++needed;
    if (needed <= std::ssize(hits)) curve[point] = hits[needed - 1];
  }
  return curve;
}

/// In the first lane: objects of all sizes, at an IoU of 0.5.
BestThreshold best_threshold(const std::vector<DetectionRecord>& detections, std::int64_t objects) {
  ThresholdSearch search(objects);
  std::int64_t hits = 0;
  std::int64_t misses = 0;
  for (std::size_t i = 0; i < detections.size(); ++i) {
    const DetectionRecord& detection = detections[i];
    hits += static_cast<std::int64_t>(detection.hits & 1);
    misses += static_cast<std::int64_t>(detection.misses & 1);
    if (i + 1 == detections.size() || detections[i + 1].score != detection.score)
      search.offer(detection.score, hits, hits + misses);
  }
  return search.best();
}

CategoryScores scores_of(const Category& category) {
  const std::vector<DetectionRecord> detections = ranked(category.detections);
  const auto& objects = category.objects;
  auto hits = hits_of(detections);
  CategoryScores scores{.best = best_threshold(detections, objects[0])};
  std::array<double, kLanes> lane_ap{};
  std::array<double, kAreas> ap{};
  std::array<double, kAreas> ar{};
  for (int area = 0; area < kAreas; ++area) {
    std::size_t found = 0;
    for (int lane = area * kThresholds; lane < (area + 1) * kThresholds; ++lane) {
      auto curve = curve_of(hits[lane], objects[area]);
      // A recall of 0 is reached at once, by a hit or not.
      if (!detections.empty()) curve.front().score = detections.front().score;
      for (const auto [score, precision] : curve) {
        lane_ap[lane] += precision;
        if (area > 0) continue;
        scores.precision.push_back(precision);
        scores.scores.push_back(score);
      }
      lane_ap[lane] = objects[area] > 0 ? lane_ap[lane] / kRecallPoints : kUndefined;
      ap[area] += lane_ap[lane];
      found += hits[lane].size();
    }
    ap[area] /= kThresholds;
    ar[area] = ratio(found, objects[area] * kThresholds);
  }

  std::array<std::int64_t, 3> found_from_limit{};
  for (const DetectionRecord& detection : detections) {
    if (detection.hits != 0)
      found_from_limit[detection.first_limit] += std::popcount(detection.hits & kAllThresholds);
  }
  constexpr int kIou50 = 0;
  constexpr int kIou75 = 5;
  scores.stats = {ap[0],
                  lane_ap[kIou50],
                  lane_ap[kIou75],
                  ap[1],
                  ap[2],
                  ap[3],
                  ratio(found_from_limit[0], objects[0] * kThresholds),
                  ratio(found_from_limit[0] + found_from_limit[1], objects[0] * kThresholds),
                  ar[0],
                  ar[1],
                  ar[2],
                  ar[3],
                  ratio(hits[kIou50].size(), objects[0]),
                  ratio(hits[kIou75].size(), objects[0])};
  return scores;
}

}  // namespace

Evaluation evaluate(std::span<const ImageRecord> images,
                    std::span<const DetectionRecord> detections,
                    std::span<const ObjectRecord> objects) {
  std::vector<Image> by_id;
  by_id.reserve(images.size());
  for (const ImageRecord& image : images) {
    by_id.push_back({image.id, image.fingerprint, detections.first(image.detections),
                     objects.first(image.objects)});
    detections = detections.subspan(image.detections);
    objects = objects.subspan(image.objects);
  }
  std::ranges::sort(by_id, {}, &Image::id);
  const auto clash = std::ranges::adjacent_find(by_id, [](const Image& a, const Image& b) {
    return a.id == b.id && a.fingerprint != b.fingerprint;
  });
  if (clash != by_id.end()) {
    throw_locally(
        "Detection::compute",
        fmt::format("expected each image once, got the id {} twice, with different contents. "
                    "Use ids that are unique over all ranks, and one update an image.",
                    clash->id));
  }
  by_id.erase(std::ranges::unique(by_id, {}, &Image::id).begin(), by_id.end());
  Evaluation evaluation{.images = std::ssize(by_id)};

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
      if (category != categories.end()) category->second.detections.push_back(&detection);
    }
  }
  std::vector<std::pair<const Category*, CategoryScores*>> tasks;
  tasks.reserve(categories.size());
  for (const auto& [id, category] : categories)
    tasks.emplace_back(&category, &evaluation.per_category[id]);
  in_parallel(std::ssize(tasks), 1, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t i = first; i < last; ++i) *tasks[i].second = scores_of(*tasks[i].first);
  });
  return evaluation;
}

}  // namespace lockstep::detail::coco
