#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>

#include "metrics/src/coco/records.h"

namespace lockstep::detail::coco {

/// COCO's 12 numbers, in its order.
using Stats = std::array<double, 12>;

struct Evaluation {
  std::int64_t images = 0;
  std::map<std::int64_t, Stats> per_category;
  /// An id that two different images have. If there is one, the rest is not filled in.
  std::optional<std::int64_t> ambiguous_id;
};

/// Ranks each category's detections over all images, and reads off precision and recall. The result
/// does not depend on the order of the images.
Evaluation evaluate(std::span<const ImageRecord> images,
                    std::span<const DetectionRecord> detections,
                    std::span<const ObjectRecord> objects,
                    const std::array<std::int64_t, 3>& limits);

}  // namespace lockstep::detail::coco
