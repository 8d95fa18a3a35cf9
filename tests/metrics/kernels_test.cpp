// The CPU kernels against ATen, on every instruction set that this machine has.

#include <limits>

#include <hwy/targets.h>
#include <rapidcheck/gtest.h>

#include <lockstep/segmentation.h>

#include "metrics/src/class_counts.h"
#include "metrics/src/row_scores.h"
#include "metrics/src/upsampled_counts.h"
#include "tests/metrics/support.h"
#include "tests/support/gpu_counts.h"

namespace lockstep::testing {
namespace {

using namespace detail;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

void on_each_instruction_set(const std::function<void()>& check) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

at::ScalarType draw_dtype() {
  return *rc::gen::element(at::kFloat, at::kHalf, at::kBFloat16);
}

RC_GTEST_PROP(Kernels, RowsMatchAten, ()) {
  at::manual_seed(draw(0, 1000));
  const std::int64_t length = draw(0, 2) == 0 ? draw(1000, 3100) : draw(2, 70);
  // Few distinct values make ties. The slice makes rows that are neither aligned nor evenly spaced.
  at::Tensor scores = draw(0, 1) == 0 ? at::randn({2, 4, length + 1}).mul(20)
                                      : at::randint(4, {2, 4, length + 1}, at::kFloat);
  const double special = *rc::gen::element(0.0, -kInfinity, kInfinity, kNan);
  scores.masked_fill_(at::rand_like(scores) < *rc::gen::element(0.0005, 0.05, 0.999), special);
  scores = scores.to(draw_dtype()).slice(1, 0, 3).slice(2, 1);
  const Labels labels{at::randint(length, {2, 3}, at::kLong), at::rand({2, 3}) < 0.8};
  const RowQuestions all{.rivals = true, .likelihood = true};
  const RowScores expected = score_rows_by_aten(scores, labels, all);
  const at::Tensor is_sound = labels.counts & ~expected.best.isnan();

  on_each_instruction_set([&] {
    const RowScores actual = score_rows(scores, labels, all);
    const auto agree = [](const at::Tensor& one, const at::Tensor& other, const at::Tensor& where,
                          double tolerance = 0) {
      return same(one.masked_select(where), other.to(one.dtype()).masked_select(where), tolerance,
                  tolerance);
    };
    LOCKSTEP_PROPERTY(agree(actual.best, expected.best, labels.counts));
    LOCKSTEP_PROPERTY(agree(actual.best_class, expected.best_class, is_sound));
    LOCKSTEP_PROPERTY(agree(actual.rivals, expected.rivals, is_sound));
    LOCKSTEP_PROPERTY(agree(actual.log_likelihood, expected.log_likelihood, labels.counts, 1e-5));
  });
}

/// Logits, and `interpolate` then `argmax` of them.
struct Upsampling {
  at::Tensor logits;
  bool align_corners;
  at::Tensor classes;
  /// Where the winner is ahead by more than rounding.
  at::Tensor is_clear;

  static Upsampling draw_case() {
    at::manual_seed(draw(0, 1000));
    const auto side = [] { return draw(0, 4) == 0 ? draw(60, 150) : draw(1, 20); };
    at::Tensor logits = at::randn({draw(1, 2), draw(2, 9), side(), side()}).to(draw_dtype());
    const std::vector<std::int64_t> size{side(), side()};
    const bool align_corners = draw(0, 1) == 1;
    const auto [scores, indices] =
        at::upsample_bilinear2d(logits.to(at::kFloat), size, align_corners).topk(2, 1);
    // An exact tie: each class comes twice, and the first must win.
    logits = at::cat({logits, logits}, 1);
    if (draw(0, 1) == 1) logits = logits.contiguous(at::MemoryFormat::ChannelsLast);
    return {logits, align_corners, indices.select(1, 0),
            scores.select(1, 0) - scores.select(1, 1) > 1e-3};
  }
};

RC_GTEST_PROP(Kernels, UpsamplingMatchesInterpolateThenArgmax, ()) {
  const auto c = Upsampling::draw_case();
  const std::int64_t classes = c.logits.size(1);
  const Labels labels{at::where(at::rand(c.classes.sizes()) < 0.8, c.classes, 1), c.is_clear};
  const auto count = [&](const at::Tensor& values, const at::Tensor& where) {
    return at::bincount(values.masked_select(where), {}, classes);
  };
  const at::Tensor expected =
      at::stack({count(labels.classes, c.is_clear), count(c.classes, c.is_clear),
                 count(c.classes, c.is_clear & (labels.classes == c.classes))});
  on_each_instruction_set([&] {
    LOCKSTEP_PROPERTY(same(count_upsampled_by_kernel(c.logits, labels, c.align_corners), expected));
    // What is not finite goes to ATen, whose arithmetic on it then holds.
    for (const double special : {kInfinity, -kInfinity, kNan}) {
      const at::Tensor spoilt = c.logits.clone();
      spoilt[-1][-1].fill_(special);
      LOCKSTEP_PROPERTY(
          same(count_upsampled_by_kernel(spoilt, labels, c.align_corners), at::Tensor()));
    }
  });
}

RC_GTEST_PROP(LowResolution, CountsAsItsInterpolationWouldOnAnyDevice, ()) {
  const auto c = Upsampling::draw_case();
  // Without the ties, since ATen rounds some channels differently from others.
  const at::Tensor logits = c.logits.chunk(2, 1).front();
  Segmentation metric({.num_classes = logits.size(1), .align_corners = c.align_corners});
  metric.update(logits.to(device()), c.classes.masked_fill(~c.is_clear, 255));
  const SegmentationResult result = metric.compute(world());
  RC_ASSERT(result.pixels == c.is_clear.sum().item<std::int64_t>() * ranks());
  RC_ASSERT(result.pixels == 0 || result.mean_iou == 1);
}

TEST(LowResolution, AtenTakesTheClassesInTiles) {
  at::manual_seed(0);
  const at::Tensor image = at::randn({7, 9, 9});
  const UpsampledBest best = best_upsampled_by_aten(image, {500, 400}, /*align_corners=*/false);
  EXPECT_TRUE(same(best.classes,
                   at::upsample_bilinear2d(image.unsqueeze(0), {500, 400}, false)[0].argmax(0)));
}

TEST(LowResolution, RefusesNanAndTheWrongNumberOfClassesWithoutWaitingForTheDevice) {
  const at::Tensor labels = at::zeros({1, 8, 8}, at::kLong);
  const Segmentation empty({.num_classes = 3});
  const at::Tensor logits = at::full({1, 3, 2, 2}, kNan, device());
  EXPECT_THAT(error_at_compute(empty,
                               [&](Segmentation& metric) {
                                 const std::int64_t before = host_synchronisations();
                                 metric.update(logits, labels);
                                 EXPECT_EQ(host_synchronisations(), before);
                               }),
              HasSubstr("got NaN"));
  EXPECT_THAT(error_of([&] { Segmentation(empty).update(at::zeros({1, 4, 2, 2}), labels); }),
              HasSubstr("number of classes"));
}

}  // namespace
}  // namespace lockstep::testing
