#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include <lockstep/class_scores.h>
#include <lockstep/mask.h>
#include <lockstep/metric.h>

namespace lockstep {

/// Two corners; the top left corner and the size; or the centre and the size. All are in pixels.
enum class BoxFormat { xyxy, xywh, cxcywh };

/// What detections and objects are compared by: their boxes, their masks, or their keypoints.
enum class IouType { bbox, segm, keypoints };

/// An image's masks, all of one size: a bool or integer tensor `[n, height, width]`, or `n` encoded
/// ones.
using Masks = std::variant<at::Tensor, std::vector<Mask>>;

/// What a model found in one image. If it found nothing, the tensors may be undefined.
struct DetectedBoxes {
  /// `[n, 4]`. If they are left out, they are those around the masks or the keypoints.
  at::Tensor boxes{};
  /// `[n]`.
  at::Tensor scores{};
  /// `[n]` integer category ids, which need not be consecutive.
  at::Tensor labels{};
  Masks masks{};
  /// `[n, points, 3]` or `[n, points * 3]`: x, y, and a number that is not read. Or `[n, points,
  /// 2]`.
  at::Tensor keypoints{};
  /// Optional, `[n]`. What makes a false alarm small, medium or large; by default, as for objects.
  at::Tensor areas{};
};

/// The objects in one image. If there are none, the tensors may be undefined.
struct TrueBoxes {
  at::Tensor boxes{};
  at::Tensor labels{};
  /// Optional, `[n]`. Non-zero for a crowd: it need not be found, and excuses detections within it.
  at::Tensor crowd{};
  /// Optional, `[n]`. What makes an object small, medium or large, and what scales the distances of
  /// keypoints. By default it is the area of the mask for `segm`, and else that of the box.
  at::Tensor areas{};
  Masks masks{};
  /// `[n, points, 3]` or `[n, points * 3]`: x, y, and a visibility, which is 0 for a point without
  /// a label. An object without labelled points need not be found.
  at::Tensor keypoints{};
};

struct DetectionOptions {
  BoxFormat box_format = BoxFormat::xyxy;
  /// How many of an image's best detections of a category count, in ascending order. Recall is
  /// given for each limit, and everything else for the last.
  std::array<std::int64_t, 3> max_detections{1, 10, 100};
  /// Optional: the names of the categories by id. With them, any other label is an error.
  std::map<std::int64_t, std::string> categories{};
  IouType iou_type = IouType::bbox;
  /// For keypoints, in place of `max_detections`.
  std::int64_t max_poses = 20;
  /// For keypoints: how far off each point may be. The default is for COCO's 17 points of a person.
  std::vector<double> sigmas{0.026, 0.025, 0.025, 0.035, 0.035, 0.079, 0.079, 0.072, 0.072,
                             0.062, 0.062, 0.107, 0.107, 0.087, 0.087, 0.089, 0.089};
};

/// COCO's numbers. One is NaN where no object counts towards it; pycocotools gives -1 there.
struct DetectionScores {
  /// Average precision over the IoU thresholds 0.5, 0.55, ... 0.95.
  double ap{};
  double ap50{};
  double ap75{};
  double ap_small{};
  double ap_medium{};
  double ap_large{};
  /// Average recall for each of `max_detections`. For keypoints, all are for `max_poses`.
  std::array<double, 3> ar{};
  double ar_small{};
  double ar_medium{};
  double ar_large{};
  double ar50{};
  double ar75{};

  /// Those that pycocotools gives for boxes and masks, in its order.
  [[nodiscard]] std::array<double, 12> stats() const {
    return {ap,    ap50,  ap75,  ap_small, ap_medium, ap_large,
            ar[0], ar[1], ar[2], ar_small, ar_medium, ar_large};
  }
  /// Those that it gives for keypoints.
  [[nodiscard]] std::array<double, 10> keypoint_stats() const {
    return {ap, ap50, ap75, ap_medium, ap_large, ar[2], ar50, ar75, ar_medium, ar_large};
  }
};

/// One category's precision-recall curves, over objects of all sizes.
struct DetectionCurves {
  /// `[10, 101]` doubles. For each IoU threshold and each recall 0, 0.01, ... 1: the best precision
  /// at that recall or beyond, and the score at which it is first reached. Both are 0 if it never
  /// is.
  at::Tensor precision{};
  at::Tensor scores{};
  /// At an IoU of 0.5.
  BestThreshold best{};
};

/// The scores are means over the categories that have objects.
struct DetectionResult : Report, DetectionScores {
  std::int64_t images{};
  /// By id, for the categories with an object that is not a crowd.
  std::map<std::int64_t, DetectionScores> per_class{};
  /// For the same categories.
  std::map<std::int64_t, DetectionCurves> curves{};
};

/// COCO's mean average precision and recall for boxes, masks or keypoints. `update` matches them,
/// and keeps 32 bytes a detection. Equal scores rank by image id, and then by their order in the
/// image.
class LOCKSTEP_API Detection : public Metric<DetectionResult> {
 public:
  explicit Detection(const DetectionOptions& options = {});

  /// Scores one whole image; pass images without objects or detections too. Waits for the device.
  /// An image that comes again unchanged, as a sampler's padding does, counts once. One id for two
  /// different images is an error at `compute`.
  void update(std::int64_t image_id, const DetectedBoxes& detected, const TrueBoxes& truth);

 private:
  [[nodiscard]] DetectionResult finish(const Totals& totals) const override;

  DetectionOptions options_;
};

}  // namespace lockstep
