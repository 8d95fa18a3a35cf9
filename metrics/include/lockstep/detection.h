#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include <lockstep/metric.h>

namespace lockstep {

/// Two corners; the top left corner and the size; or the centre and the size. All are in pixels.
enum class BoxFormat { xyxy, xywh, cxcywh };

/// What a model found in one image. If it found nothing, the tensors may be undefined.
struct DetectedBoxes {
  /// `[n, 4]`.
  at::Tensor boxes{};
  /// `[n]`.
  at::Tensor scores{};
  /// `[n]` integer category ids, which need not be consecutive.
  at::Tensor labels{};
};

/// The objects in one image. If there are none, the tensors may be undefined.
struct TrueBoxes {
  at::Tensor boxes{};
  at::Tensor labels{};
  /// Optional, `[n]`. Non-zero for a crowd: it need not be found, and excuses detections within it.
  at::Tensor crowd{};
  /// Optional, `[n]`. What makes an object small, medium or large; by default, its box's area.
  at::Tensor areas{};
};

struct DetectionOptions {
  BoxFormat box_format = BoxFormat::xyxy;
  /// How many of an image's best detections of a category count, in ascending order. Recall is
  /// given for each limit, and everything else for the last.
  std::array<std::int64_t, 3> max_detections{1, 10, 100};
  /// Optional: the names of the categories by id. With them, any other label is an error.
  std::map<std::int64_t, std::string> categories{};
};

/// COCO's 12 numbers. One is NaN where no object counts towards it; pycocotools gives -1 there.
struct DetectionScores {
  /// Average precision over the IoU thresholds 0.5, 0.55, ... 0.95.
  double ap{};
  double ap50{};
  double ap75{};
  double ap_small{};
  double ap_medium{};
  double ap_large{};
  /// Average recall for each of `max_detections`.
  std::array<double, 3> ar{};
  double ar_small{};
  double ar_medium{};
  double ar_large{};

  /// In the order of pycocotools.
  [[nodiscard]] std::array<double, 12> stats() const {
    return {ap,    ap50,  ap75,  ap_small, ap_medium, ap_large,
            ar[0], ar[1], ar[2], ar_small, ar_medium, ar_large};
  }
};

/// The scores are means over the categories that have objects.
struct DetectionResult : Report, DetectionScores {
  std::int64_t images{};
  /// By id, for the categories with an object that is not a crowd.
  std::map<std::int64_t, DetectionScores> per_class{};
};

/// COCO's mean average precision and recall for boxes. Boxes are matched in `update`, which keeps
/// 32 bytes a detection. Equal scores rank by image id, and then by their order in the image.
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
