#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <lockstep/detection.h>

#include "metrics/src/coco/matching.h"

namespace lockstep::detail::coco {

/// The detections or the objects of one image, on the host. It refuses tensors of a wrong shape or
/// dtype, and refers to the encoded masks that it is given.
class ImageSide {
 public:
  ImageSide(MetricState& state, const DetectionOptions& options, std::int64_t image_id,
            const DetectedBoxes& detected);
  ImageSide(MetricState& state, const DetectionOptions& options, std::int64_t image_id,
            const TrueBoxes& truth);
  ImageSide(const ImageSide&) = delete;
  ImageSide& operator=(const ImageSide&) = delete;

  [[nodiscard]] std::span<const Instance> instances() const { return instances_; }

  /// Whether all values are sound, and all masks the size of the first of `other`'s. If not,
  /// `compute` will say which is not.
  [[nodiscard]] bool check(const ImageSide& other) const;

  /// Changes with any value that matching reads.
  [[nodiscard]] std::uint64_t fingerprint() const;

 private:
  template <class Side>
  void read(const Side& side);
  void read_masks(const Masks& masks);
  void read_keypoints(const at::Tensor& keypoints);
  void read_boxes(const at::Tensor& boxes);
  /// Calls `take(instance, value)` with each instance's element of `values`.
  template <class T, class Take>
  void attach(const at::Tensor& values, std::string_view name, Take take);
  [[noreturn]] void refuse(std::string_view name, std::string_view expected,
                           const at::Tensor& given) const;
  [[nodiscard]] std::string problem_with(const Instance& instance, const Mask* model) const;

  MetricState& state_;
  const DetectionOptions& options_;
  std::int64_t image_id_;
  bool is_truth_;
  std::vector<Instance> instances_;
  std::vector<Mask> masks_;
  std::vector<Keypoint> keypoints_;
};

}  // namespace lockstep::detail::coco
