#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include <lockstep/class_scores.h>

#include "metrics/src/coco/records.h"

namespace lockstep::detail::coco {

inline constexpr int kRecallPoints = 101;

/// The members of `DetectionScores`, in their order.
using Stats = std::array<double, 14>;

struct CategoryScores {
  Stats stats{};
  /// `[kThresholds][kRecallPoints]`, as in `DetectionCurves`.
  std::vector<double> precision{};
  std::vector<double> scores{};
  BestThreshold best{};
};

struct Evaluation {
  std::int64_t images = 0;
  std::map<std::int64_t, CategoryScores> per_category{};
};

/// Ranks each category's detections over all images, and reads off precision and recall. The result
/// does not depend on the order of the images. Throws if two different images have one id.
Evaluation evaluate(std::span<const ImageRecord> images,
                    std::span<const DetectionRecord> detections,
                    std::span<const ObjectRecord> objects);

}  // namespace lockstep::detail::coco
