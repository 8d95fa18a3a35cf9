// Small cases of COCO's average precision, with known answers.

#include <lockstep/detection.h>
#include <lockstep/gather.h>

#include "tests/metrics/support.h"

namespace lockstep::testing {
namespace {

struct Image {
  std::int64_t id;
  DetectedBoxes detected;
  TrueBoxes truth;
};

at::Tensor boxes(const std::vector<float>& numbers) {
  return floats(numbers).view({-1, 4});
}

TrueBoxes one_object(std::int64_t label = 0) {
  return {.boxes = boxes({0, 0, 10, 10}), .labels = longs({label})};
}

/// Exactly where `one_object` is.
DetectedBoxes one_detection(float score, std::int64_t label = 0) {
  return {boxes({0, 0, 10, 10}), floats({score}), longs({label})};
}

/// Checks that the result is the same in either order, starting from any rank.
DetectionResult evaluate(std::vector<Image> images, const DetectionOptions& options = {}) {
  std::vector<DetectionResult> results;
  for (int shift = 0; shift < 2 * ranks(); ++shift) {
    Detection metric(options);
    for (int i = 0; i < std::ssize(images); ++i) {
      if (is_mine(i + shift / 2)) metric.update(images[i].id, images[i].detected, images[i].truth);
    }
    results.push_back(metric.compute(world()));
    EXPECT_EQ(results.back().json(), results.front().json());
    std::ranges::reverse(images);
  }
  return results.front();
}

TEST(Detection, CountsImagesWithoutObjectsOrDetections) {
  const Image found{1, one_detection(0.6), one_object()};
  EXPECT_DOUBLE_EQ(evaluate({found, {2, one_detection(0.9), {}}}).ap, 0.5);
  EXPECT_DOUBLE_EQ(evaluate({found, {2, {}, one_object()}}).ap, 51.0 / 101);
}

TEST(FailureEnded, DetectionDiesOfPredictionsOnTheCpu) {
  // Image i has i false alarms that outrank its one hit. Its truth is on the device.
  const auto found_in = [](std::int64_t image) {
    at::Tensor found = at::tensor({50.0F, 50.0F, 60.0F, 60.0F}).repeat({image + 1, 1});
    found[image].sub_(50);
    return std::pair(found, at::arange(image + 1, 0, -1, at::kFloat));
  };
  std::vector<std::int64_t> ids;
  std::vector<std::pair<at::Tensor, at::Tensor>> own;
  for (std::int64_t image = rank(); image < 3; image += ranks())
    own.push_back(found_in(ids.emplace_back(image)));

  Detection metric;
  std::int64_t image = 0;
  for (const auto& [found, scores] : gather_by_id(world(), ids, own)) {
    EXPECT_TRUE(found.is_cpu() && same(found, found_in(image).first));
    metric.update(image++, {found, scores, at::zeros_like(scores, at::kLong)}, one_object());
  }
  // Three false alarms, then three hits: the best precision is that at the end.
  EXPECT_NEAR(metric.compute().ap, 0.5, 1e-12);
}

TEST(Detection, ExcusesDetectionsInACrowd) {
  const DetectedBoxes detected{boxes({60, 60, 70, 70, 80, 80, 90, 90, 0, 0, 10, 10}),
                               floats({0.9, 0.8, 0.7}), longs({0, 0, 0})};
  const TrueBoxes with_crowd{.boxes = boxes({0, 0, 10, 10, 50, 50, 150, 150}),
                             .labels = longs({0, 0}),
                             .crowd = longs({0, 1}).to(at::kBool)};
  EXPECT_DOUBLE_EQ(evaluate({{1, detected, with_crowd}}).ap, 1);
  EXPECT_NEAR(evaluate({{1, detected, one_object()}}).ap, 1.0 / 3, 1e-14);
}

TEST(Detection, BreaksTiesByImageIdAndThenByPosition) {
  constexpr std::int64_t kLarge = 1LL << 62;
  const DetectedBoxes tied = one_detection(0.5);
  EXPECT_DOUBLE_EQ(evaluate({{0, tied, {}}, {1, tied, one_object()}}).ap, 0.5);
  EXPECT_DOUBLE_EQ(evaluate({{kLarge + 1, tied, {}}, {kLarge, tied, one_object()}}).ap, 1);
  const DetectedBoxes miss_first{boxes({50, 50, 60, 60, 0, 0, 10, 10}), floats({0.5, 0.5}),
                                 longs({0, 0})};
  EXPECT_DOUBLE_EQ(evaluate({{0, miss_first, one_object()}}).ap, 0.5);
}

TEST(Detection, CountsFalseAlarmsOfAClassThatARankLacks) {
  const std::vector<Image> images{{0,
                                   {boxes({0, 0, 10, 10, 0, 0, 10, 10, 0, 0, 10, 10}),
                                    floats({0.6, 0.9, 0.9}), longs({0, 1, 2})},
                                   one_object(0)},
                                  {1, one_detection(0.8, 1), one_object(1)}};
  const DetectionResult result = evaluate(images);
  EXPECT_DOUBLE_EQ(result.ap, 0.75);
  EXPECT_DOUBLE_EQ(result.per_class.at(0).ap, 1);
  EXPECT_DOUBLE_EQ(result.per_class.at(1).ap, 0.5);
  EXPECT_FALSE(result.per_class.contains(2));
  for (const Image& image : images) {
    Detection alone;
    alone.update(image.id, image.detected, image.truth);
    EXPECT_DOUBLE_EQ(alone.compute().ap, 1);
  }
}

TEST(Detection, TakesTheAreaFromTheBoxUnlessItIsGiven) {
  TrueBoxes truth = one_object();
  const DetectionResult small = evaluate({{0, one_detection(1), truth}});
  truth.areas = floats({100 * 100});
  const DetectionResult large = evaluate({{0, one_detection(1), truth}});
  EXPECT_THAT((std::array{small.ap_small, small.ap_large, large.ap_small, large.ap_large}),
              ElementsAre(1, IsNan(), IsNan(), 1));
}

TEST(Detection, TakesAnyAscendingLimits) {
  const DetectedBoxes miss_first{boxes({50, 50, 60, 60, 0, 0, 10, 10}), floats({0.9, 0.5}),
                                 longs({0, 0})};
  const auto recalls = [&](std::array<std::int64_t, 3> limits) {
    return evaluate({{0, miss_first, one_object()}}, {.max_detections = limits}).ar;
  };
  EXPECT_THAT(recalls({0, 1, 1LL << 62}), ElementsAre(0, 0, 1));
  EXPECT_THAT(recalls({1, 2, 2}), ElementsAre(0, 1, 1));
}

TEST(Detection, ComparesMasksAndNotTheirBoxes) {
  // Three columns of a square, and two of them: an IoU of 2/3, in one box.
  const at::Tensor found = longs({1, 0, 1}).expand({1, 3, 3});
  const std::vector square{Mask::from_polygons({{0, 0, 3, 0, 3, 3, 0, 3}}, 3, 3)};
  const Image image{0,
                    {.scores = floats({1}), .labels = longs({0}), .masks = found},
                    {.labels = longs({0}), .masks = square}};
  EXPECT_DOUBLE_EQ(evaluate({image}, {.iou_type = IouType::segm}).ap, 0.4);
  EXPECT_DOUBLE_EQ(evaluate({image}).ap, 1);
}

TEST(Padding, OfImagesCountsOnce) {
  const Image found{1, one_detection(0.6), one_object()};
  const DetectionResult result = evaluate({found, {2, {}, one_object()}, found});
  EXPECT_EQ(result.images, 2);
  EXPECT_DOUBLE_EQ(result.ap, 51.0 / 101);
}

class DetectionFault : public UsableAfterwards {
 protected:
  static std::string error_for(const DetectedBoxes& detected, const TrueBoxes& truth) {
    return error_at_compute(Detection({.categories = {{0, "cat"}}}), [&](Detection& metric) {
      error_of([&] { metric.update(42, detected, truth); });
    });
  }
};

TEST_F(DetectionFault, InAValueNamesTheImageAndTheBox) {
  EXPECT_THAT(
      error_for(one_detection(NAN), {}),
      AllOf(HasSubstr(last_rank()), HasSubstr("detected box 0 of image 42"), HasSubstr("got NaN")));
  EXPECT_THAT(error_for(one_detection(1, 5), {}), HasSubstr("got the label 5"));
  EXPECT_THAT(error_for({}, {.boxes = boxes({20, 20, 5, 5}), .labels = longs({0})}),
              AllOf(HasSubstr("true box 0 of image 42"), HasSubstr("box_format is xyxy")));
  EXPECT_THAT(error_for({}, {.boxes = boxes({0, 0, INFINITY, 5}), .labels = longs({0})}),
              HasSubstr("got inf"));
}

TEST_F(DetectionFault, InAShapeNamesTheTensor) {
  EXPECT_THAT(error_for({floats({0, 0, 1, 1}), floats({1}), longs({0})}, {}),
              HasSubstr("detected boxes of image 42 as [n, 4], got float32[4]"));
  EXPECT_THAT(error_for({boxes({0, 0, 1, 1}), {}, longs({0})}, {}),
              HasSubstr("scores of image 42 as [1], got an undefined"));
  EXPECT_THAT(error_for({}, {.labels = longs({0})}),
              HasSubstr("true labels of image 42 as integers [0]"));
  EXPECT_THAT(error_for({boxes({0, 0, 1, 1}), longs({0}), floats({0.5})}, {}),
              HasSubstr("as integers [1], got float32[1]"));
}

TEST_F(DetectionFault, OfOneIdForTwoImages) {
  Detection metric;
  if (rank() == 0) metric.update(7, one_detection(0.5), one_object());
  if (is_last()) metric.update(7, {}, one_object());
  EXPECT_THAT(error_of([&] { std::ignore = metric.compute(world()); }),
              HasSubstr("the id 7 twice"));
}

TEST_F(DetectionFault, OfLimitsOutOfOrder) {
  EXPECT_THAT(error_of([] { Detection({.max_detections = {10, 1, 100}}); }),
              HasSubstr("ascending max_detections"));
}

}  // namespace
}  // namespace lockstep::testing
