#pragma once

#include <cstdint>
#include <vector>

#include "metrics/src/coco/records.h"

namespace lockstep::detail::coco {

/// A detection or an object.
struct Box {
  double x;
  double y;
  double width;
  double height;
  std::int64_t category = 0;
  double area = 0;
  double score = 0;
  bool is_crowd = false;
};

struct Matches {
  std::vector<DetectionRecord> detections;
  std::vector<ObjectRecord> objects;
};

/// Matches one image's detections to its objects, up to `limit` of them for each category.
Matches match_image(std::vector<Box> detections, std::vector<Box> objects, std::int64_t limit);

}  // namespace lockstep::detail::coco
