// Small cases with known answers, and bad input, for the metrics that count classes.

#include <lockstep/metrics.h>
#include <lockstep/sampler.h>

#include "tests/metrics/support.h"

namespace lockstep::testing {
namespace {

using Names = std::vector<std::string>;

const Names entity_tags{"O", "B-LOC", "I-LOC", "B-PER"};

TEST(Padding, IsNotScored) {
  for (const std::int64_t samples : {5, 2}) {
    Classification metric({.num_classes = 2});
    const Sampler sampler(samples, world(), {.global_batch_size = 8});
    for (const at::Tensor& rows : sampler.epoch(0)) {
      metric.update(rows.ne(0).to(device()), at::zeros_like(rows));
    }
    const ClassificationResult result = metric.compute(world());
    EXPECT_EQ(result.samples, samples);
    EXPECT_EQ(result.accuracy, 1.0 / static_cast<double>(samples));
  }
}

TEST(Padding, OfAnotherSamplerIsDroppedByTheGather) {
  const int padded = (5 + ranks() - 1) / ranks() * ranks();
  const at::Tensor ids = my_share(at::arange(padded).remainder(5)).to(device());
  EXPECT_TRUE(same(gather_by_id(world(), ids, ids.eq(0)), at::arange(5).eq(0)));
}

TEST(Classification, AveragesOverTheClassesThatOccur) {
  Classification metric({.num_classes = 4});
  metric.update(my_share(longs({0, 0, 1, 1, 1})), my_share(longs({0, 0, 0, 1, 2})));
  const ClassificationResult result = metric.compute(world());
  const auto& classes = result.per_class;
  EXPECT_THAT((std::array{classes[0].f1, classes[1].f1, classes[2].f1, classes[3].f1}),
              ElementsAre(0.8, 0.5, 0, IsNan()));
  EXPECT_DOUBLE_EQ(result.macro.f1, 1.3 / 3);
  EXPECT_DOUBLE_EQ(result.micro.f1, 0.6);
  EXPECT_DOUBLE_EQ(result.weighted.f1, 0.58);
}

TEST(Classification, ReadsLargeSlicesOfLogitsInAnyPrecision) {
  at::manual_seed(1);
  const at::Tensor labels = at::randint(30'000, {2, 20}, at::kLong);
  const at::Tensor all =
      at::randn({2, 21, 30'000}).scatter_add_(2, labels.unsqueeze(2), at::full({2, 20, 1}, 4.0));
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const at::Tensor exact = all.to(dtype).to(at::kDouble).slice(1, 0, 20);
    const at::Tensor logits = all.to(dtype).to(device()).slice(1, 0, 20);
    Classification scores({.num_classes = 30'000, .top_k = 30'000});
    Perplexity perplexity;
    scores.update(logits, labels);
    perplexity.update(logits, labels);
    EXPECT_EQ(scores.compute().accuracy, exact.argmax(2).eq(labels).sum().item<double>() / 40);
    EXPECT_EQ(scores.compute().top_k_accuracy, 1);
    EXPECT_NEAR(perplexity.compute().loss,
                at::cross_entropy_loss(exact.flatten(0, 1), labels.flatten()).item<double>(), 1e-5);
  }
}

TEST(Perplexity, WeighsTokensAndNotBatches) {
  Perplexity metric;
  if (rank() == 0) metric.update(floats({0, 0, NAN, NAN}).view({2, 2}), longs({1, -100}));
  if (is_last()) metric.update(floats({0}).expand({3, 32}), longs({1, 2, 3}));
  const PerplexityResult result = metric.compute(world());
  EXPECT_EQ(result.tokens, 4);
  EXPECT_NEAR(result.perplexity, 16, 1e-5);
}

TEST(Calibration, PutsAProbabilityOnAnEdgeInTheLowerBin) {
  Calibration metric({.num_bins = 4, .probabilities = true});
  metric.update(my_share(floats({0.75, 0.25, 0.25, 0.75, 0, 1}).view({3, 2})),
                my_share(longs({0, 0, 1})));
  const CalibrationResult result = metric.compute(world());
  EXPECT_EQ(result.per_bin[2].samples, 2);
  EXPECT_DOUBLE_EQ(result.expected_error, 0.25 * 2 / 3);
  EXPECT_DOUBLE_EQ(result.maximum_error, 0.25);
}

TEST(BinaryRanking, IsUndefinedWithOneLabel) {
  BinaryRanking metric;
  metric.update(floats({0.1, 0.2}), longs({1, 1}).to(at::kBool));
  EXPECT_THAT(metric.compute(world()).auroc, IsNan());
  EXPECT_EQ(metric.compute(world()).average_precision, 1);
}

TEST(Segmentation, KeepsIgnoredPixelsOutOfTheUnion) {
  for (const std::int64_t x : {0, 1, 255}) {
    Segmentation metric({.num_classes = 2});
    metric.update(my_share(longs({0, 1, 1, 1, x})),
                  my_share(longs({0, 0, 1, 1, 255}).to(at::kByte)));
    const SegmentationResult result = metric.compute(world());
    EXPECT_DOUBLE_EQ(result.per_class[0].iou, 1.0 / 2);
    EXPECT_DOUBLE_EQ(result.per_class[1].iou, 2.0 / 3);
    EXPECT_DOUBLE_EQ(result.mean_iou, 7.0 / 12);
  }
}

TEST(Segmentation, PoolsRanksAndLeavesOutAbsentClasses) {
  Segmentation metric({.num_classes = 3});
  if (rank() == 0) metric.update(longs({0, 0, 0, 0}), longs({0, 0, 0, 0}));
  if (is_last()) metric.update(longs({1, 1}), longs({0, 1}));
  const SegmentationResult result = metric.compute(world());
  EXPECT_THAT(
      (std::array{result.per_class[0].iou, result.per_class[1].iou, result.per_class[2].iou}),
      ElementsAre(0.8, 0.5, IsNan()));
  EXPECT_DOUBLE_EQ(result.mean_iou, 0.65);
}

TEST(Segmentation, WarnsOfAnIgnoreIndexThatIsAClass) {
  const auto warning = [](std::int64_t ignore_index) {
    ::testing::internal::CaptureStderr();
    const Segmentation metric({.num_classes = 150, .ignore_index = ignore_index});
    return ::testing::internal::GetCapturedStderr();
  };
  EXPECT_THAT(warning(0), HasSubstr("ignore_index 0 is also one of its 150 classes"));
  EXPECT_THAT(warning(255), IsEmpty());
}

TEST(Tagging, IsLenientOrStrict) {
  const auto scores = [](std::optional<TagScheme> strict) {
    Tagging metric({.tags = entity_tags, .strict = strict});
    if (is_last())
      metric.update(Names{"I-LOC", "I-LOC", "O", "B-PER"}, Names{"B-LOC", "I-LOC", "O", "B-PER"});
    const ClassScores micro = metric.compute(world()).micro;
    return std::array{micro.precision, micro.recall, micro.f1};
  };
  EXPECT_THAT(scores(std::nullopt), ElementsAre(1, 1, 1));
  EXPECT_THAT(scores(TagScheme::iob2), ElementsAre(1, 0.5, DoubleEq(2.0 / 3)));
}

TEST(Tagging, JoinsEntitiesAcrossSubWordsButNotSentencesOrRanks) {
  Tagging metric({.tags = entity_tags});
  metric.update(
      at::one_hot(at::tensor({2L, 0L, 2L, 2L, 2L, 2L}), 4).view({2, 3, 4}).to(device(), at::kFloat),
      longs({2, -100, 2, 2, 2, 2}).view({2, 3}));
  const TaggingResult result = metric.compute(world());
  EXPECT_EQ(result.per_type.at("LOC").support, 2 * ranks());
  EXPECT_EQ(result.per_type.at("LOC").correct, 2 * ranks());
  EXPECT_EQ(result.tokens, 5 * ranks());
}

class BadInput : public UsableAfterwards {};

/// Each metric that takes scores for three classes.
void for_each_metric(const auto& check) {
  check(Classification({.num_classes = 3}));
  check(ConfusionMatrix({.num_classes = 3}));
  check(Calibration());
  check(Perplexity());
  check(Segmentation({.num_classes = 3}));
  check(Tagging({.tags = {"O", "B", "I"}}));
}

std::string error_of_update(const auto& metric, const at::Tensor& predictions,
                            const at::Tensor& labels) {
  return error_at_compute(metric,
                          [&](auto& own) { error_of([&] { own.update(predictions, labels); }); });
}

TEST_F(BadInput, ALabelOutOfRange) {
  const at::Tensor logits = floats({0}).expand({2, 3});
  for_each_metric([&](const auto& metric) {
    for (const std::int64_t label : {3, -1}) {
      EXPECT_THAT(error_of_update(metric, logits, longs({0, label})),
                  AllOf(HasSubstr(last_rank()), HasSubstr("labels from 0 to 2"),
                        HasSubstr("got " + std::to_string(label))));
    }
  });
  EXPECT_THAT(error_of_update(Segmentation({.num_classes = 3, .reduce_labels = true}), logits,
                              longs({3, 4})),
              AllOf(HasSubstr("0 to 3 before reduce_labels"), HasSubstr("got 4.")));
  EXPECT_THAT(error_of_update(BinaryRanking(), floats({0, 0}), longs({1, -1})),
              HasSubstr("got -1"));
  EXPECT_THAT(error_of_update(Classification({.num_classes = 3}), longs({5}), longs({0})),
              HasSubstr("predictions from 0 to 2, got 5"));
}

TEST_F(BadInput, ANanScore) {
  const auto says_it = AllOf(HasSubstr(last_rank()), HasSubstr("got NaN"));
  for_each_metric([&](const auto& metric) {
    EXPECT_THAT(error_of_update(metric, floats({0, 0, 0, 9, NAN, 0}).view({2, 3}), longs({0, 0})),
                says_it);
  });
  EXPECT_THAT(error_of_update(BinaryRanking(), floats({NAN}), longs({1})), says_it);
  EXPECT_THAT(
      error_of_update(Calibration({.probabilities = true}), floats({0.5, -3}), longs({1})[0]),
      HasSubstr("from 0 to 1, got -3"));
}

TEST_F(BadInput, AWrongShapeOrDtype) {
  for_each_metric([](const auto& metric) {
    EXPECT_THAT(
        error_of_update(metric, floats({0}).expand({2, 3}), longs({0, 0}).view({2, 1})),
        AllOf(HasSubstr(last_rank()), HasSubstr("int64[2, 1]"), HasSubstr("got float32[2, 3]")));
    EXPECT_THAT(error_of_update(metric, longs({0}), floats({0})),
                HasSubstr("integer labels, got float32[1]"));
    EXPECT_THAT(error_of_update(metric, at::Tensor(), longs({0})), HasSubstr("got none"));
  });
  EXPECT_THAT(error_of_update(BinaryRanking(), floats({0, 1}).view({1, 2}), longs({1})),
              HasSubstr("float32[1, 2] and int64[1]"));
  EXPECT_THAT(
      error_of_update(Classification({.num_classes = 3, .top_k = 2}), longs({0}), longs({0})),
      HasSubstr("scores for top_k"));
}

TEST_F(BadInput, InOptionsOrTags) {
  EXPECT_THAT(error_of([] { Classification({.num_classes = 0}); }),
              HasSubstr("num_classes from 2"));
  EXPECT_THAT(error_of([] { Classification({.num_classes = 3, .top_k = 4}); }),
              HasSubstr("top_k from 1 to 3, got 4"));
  EXPECT_THAT(error_of([] { Tagging({.tags = {"O", "PER", "B-LOC"}}); }), HasSubstr("got 'PER'"));
  EXPECT_THAT(error_of([] { Tagging({.tags = {"S-PER"}, .strict = TagScheme::iob2}); }),
              AllOf(HasSubstr("IOB2"), HasSubstr("'S-PER'")));
  EXPECT_THAT(error_at_compute(Tagging({.tags = entity_tags}),
                               [](Tagging& metric) { metric.update(Names{"B-ORG"}, Names{"O"}); }),
              HasSubstr("got 'B-ORG'"));
}

}  // namespace
}  // namespace lockstep::testing
