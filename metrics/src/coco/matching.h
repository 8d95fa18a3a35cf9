#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include <lockstep/mask.h>

#include "metrics/src/coco/records.h"

namespace lockstep::detail::coco {

struct Box {
  double x;
  double y;
  double width;
  double height;
};

struct Keypoint {
  double x;
  double y;
  bool is_labelled;
};

/// A detection or an object. It has a mask or keypoints only where they are what is compared.
struct Instance {
  Box box{};
  std::int64_t category = 0;
  double area = 0;
  double score = 0;
  const Mask* mask = nullptr;
  std::span<const Keypoint> keypoints{};
  /// Any number of detections may match it.
  bool is_crowd = false;
  /// It need not be found.
  bool is_ignored = false;
};

struct Matches {
  std::vector<DetectionRecord> detections;
  std::vector<ObjectRecord> objects;
};

/// Matches one image's detections to its objects, up to the last of `limits` for each category.
Matches match_image(std::span<const Instance> detections, std::span<const Instance> objects,
                    const std::array<std::int64_t, 3>& limits, std::span<const double> sigmas);

}  // namespace lockstep::detail::coco
