// What all metrics share: state, merging, reports and the handling of faults.

#include <sstream>

#include <c10/core/InferenceMode.h>

#include <lockstep/metrics.h>

#include "tests/metrics/support.h"
#include "tests/support/gpu_counts.h"

namespace lockstep::testing {
namespace {

/// A user's own metric.
class RegressionError : public Metric<> {
 public:
  RegressionError() : Metric("RegressionError") {
    state().declare("squares", Merge::sum, at::kDouble);
    state().declare("count", Merge::sum, at::kLong);
  }

  void update(const at::Tensor& predictions, const at::Tensor& targets) {
    const at::Tensor errors = (predictions - targets).to(at::kDouble);
    state().flag(errors.isnan(), errors, "errors that are numbers", "Check the model.");
    state().add("squares", errors.square().sum());
    state().add("count", errors.numel());
  }

 private:
  [[nodiscard]] Report finish(const Totals& totals) const override {
    return Report().add("rmse", (totals.at("squares") / totals.at("count")).sqrt().item<double>());
  }
};

/// Has state of every kind, and gives it back as it is.
struct Transparent : Metric<Totals> {
  Transparent() : Metric("Transparent") {
    state().declare("rows", Merge::concatenate, at::kLong, {2});
    state().declare("sum", Merge::sum, at::kLong);
    state().declare("least", Merge::min, at::kLong, {2});
    state().declare("most", Merge::max, at::kDouble);
  }
  using Metric::state;
  [[nodiscard]] Totals finish(const Totals& totals) const override { return totals; }
};

class Metrics : public UsableAfterwards {};

TEST_F(Metrics, OfAUsersOwnMergeAcrossRanks) {
  RegressionError metric;
  metric.update(my_share(floats({1, 7, 0, 2})), my_share(floats({0, 0, 7, 1})));
  EXPECT_EQ(metric.compute(world())["rmse"], 5);
}

TEST_F(Metrics, ConcatenateRowsWhereARankNeverUpdates) {
  Transparent metric;
  if (rank() == 0) {
    const at::Tensor buffer = longs({1, 2}).view({1, 2});
    metric.state().add("rows", buffer);
    metric.state().add("rows", buffer.add_(2).cpu());
  }
  if (is_last()) metric.state().add("rows", longs({5, 6}).view({1, 2}));
  EXPECT_TRUE(same(metric.compute(world()).at("rows"), at::arange(1, 7).view({3, 2})));
}

TEST_F(Metrics, CountPastThePrecisionOfFloats) {
  for (const std::int64_t large : {1LL << 24, 1LL << 53}) {
    Transparent metric;
    if (rank() == 0) metric.state().add("sum", longs({large})[0]);
    if (is_last()) metric.state().add("sum", 1);
    EXPECT_EQ(metric.compute(world()).at("sum").item<std::int64_t>(), large + 1);
  }
}

TEST_F(Metrics, TakeMinimaAndMaximaByElement) {
  Transparent metric;
  metric.state().add("least", longs({rank() + 5, -rank()}));
  if (is_last()) metric.state().add("most", -2.5);
  const Totals totals = metric.compute(world());
  EXPECT_TRUE(same(totals.at("least"), longs({5, 1 - ranks()})));
  EXPECT_EQ(totals.at("most").item<double>(), -2.5);
}

TEST_F(Metrics, RefuseStateThatWasNotDeclaredSo) {
  Transparent metric;
  MetricState& state = metric.state();
  EXPECT_THAT(error_of([&] { state.add("sum", 0.5); }),
              HasSubstr("expected int64[] for 'sum', got float64[]"));
  EXPECT_THAT(error_of([&] { state.add("rows", longs({1, 2})); }), HasSubstr("int64[*, 2]"));
  EXPECT_THAT(error_of([&] { state.add("total", 1); }), HasSubstr("no state 'total'"));
  EXPECT_THAT(error_of([&] { state.declare("small", Merge::sum, at::kFloat); }),
              HasSubstr("int64 or float64"));
}

TEST_F(Metrics, WeighALossByItsSamples) {
  Summary loss;
  if (rank() == 0) loss.update(floats({1})[0], 4);
  if (is_last()) loss.update(6.0, 1);
  loss.update(floats({NAN})[0], 0);
  const SummaryResult result = loss.compute(world());
  EXPECT_THAT((std::array{result.mean, result.sum, result.min, result.max, result.weight}),
              ElementsAre(2, 10, 1, 6, 5));
}

TEST_F(Metrics, ComputeMergeCopyAndResetWithoutSideEffects) {
  Summary metric;
  metric.update(floats({1, 3}).add(rank()).requires_grad_());
  Summary copy = metric;
  EXPECT_EQ(metric.compute(world()).json(), metric.compute(world()).json());
  EXPECT_EQ(collectives_in([&] { EXPECT_EQ(metric.compute().mean, 2 + rank()); }), 0);
  copy.update(floats({-1}));
  EXPECT_EQ(metric.compute().weight, 2);
  metric.merge(copy);
  metric.merge(metric);
  EXPECT_EQ(metric.compute().weight, 10);
  EXPECT_EQ(metric.compute().min, -1);
  metric.reset();
  EXPECT_THAT(metric.compute(world()).mean, IsNan());
  EXPECT_EQ(copy.compute().weight, 3);
}

TEST_F(Metrics, WorkInAndOutOfInferenceMode) {
  Classification metric({.num_classes = 2});
  {
    const c10::InferenceMode inference;
    metric.update(longs({0, 1}), longs({0, 0}));
    EXPECT_EQ(metric.compute(world()).accuracy, 0.5);
  }
  metric.update(longs({1, 1}), longs({1, 1}));
  EXPECT_EQ(metric.compute(world()).accuracy, 0.75);
}

TEST_F(Metrics, MergeInOneExchange) {
  Summary loss;
  Classification scores({.num_classes = 2});
  BinaryRanking ranking;
  loss.update(rank());
  scores.update(longs({1}), longs({rank() % 2}));
  ranking.update(floats({0.5, 0.25}), longs({1, 0}));
  const int for_three = collectives_in([&] {
    const auto [a, b, c] = compute_all(world(), std::tie(loss, scores, ranking));
    EXPECT_EQ(a.max, ranks() - 1);
    EXPECT_EQ(b.per_class[1].correct, ranks() / 2);
    EXPECT_EQ(c.positives, ranks());
  });
  EXPECT_GT(for_three, 0);
  EXPECT_EQ(for_three, collectives_in([&] {
              std::ignore =
                  compute_all(world(), std::tie(loss, scores, ranking, loss, scores, ranking));
            }));
}

TEST_F(Metrics, UpdateWithoutWaitingForTheDevice) {
  const at::Tensor logits = floats({1, 2, 3, 6, 5, 4}).view({2, 3});
  const at::Tensor labels = longs({2, 7});
  const std::int64_t waits = host_synchronisations();
  Classification({.num_classes = 3, .top_k = 2}).update(logits, labels);
  Classification({.num_classes = 3}).update(labels, at::zeros({2}, at::kLong));
  ConfusionMatrix({.num_classes = 3}).update(logits, labels);
  Calibration().update(logits, labels);
  Perplexity().update(logits, labels);
  Segmentation({.num_classes = 3, .reduce_labels = true}).update(logits, labels);
  BinaryRanking().update(logits.select(1, 0), labels);
  Summary().update(logits, 2);
  EXPECT_EQ(host_synchronisations(), waits);
}

TEST_F(Metrics, AreUndefinedWithoutData) {
  const auto scores = Classification({.num_classes = 3, .top_k = 2}).compute(world());
  const auto tags = Tagging({.tags = {"O", "B-X"}}).compute(world());
  const auto pixels = Segmentation({.num_classes = 3}).compute(world());
  EXPECT_THAT(
      (std::array{scores.accuracy, scores.top_k_accuracy, scores.micro.f1, scores.macro.f1,
                  scores.weighted.f1, tags.micro.f1, tags.accuracy, pixels.mean_iou,
                  pixels.overall_accuracy, Summary().compute(world()).sum,
                  Calibration().compute(world()).expected_error,
                  BinaryRanking().compute(world()).auroc, Perplexity().compute(world()).perplexity,
                  RegressionError().compute(world())["rmse"]}),
      ::testing::Each(IsNan()));
  EXPECT_THAT(Detection().compute(world()).stats(), ::testing::Each(IsNan()));
}

TEST_F(Metrics, ThrowAFaultOfOneRankOnAllUntilReset) {
  Summary metric;
  if (is_last()) metric.update(floats({1, NAN, NAN}));
  Summary merged;
  merged.merge(metric);
  const auto says_it =
      AllOf(HasSubstr(last_rank()),
            HasSubstr("Summary::update, expected values that are numbers, got NaN and 1 more"));
  EXPECT_THAT(error_of([&] { std::ignore = merged.compute(world()); }), says_it);
  if (is_last()) {
    EXPECT_THAT(error_of([&] { std::ignore = metric.compute(); }), says_it);
  }
  metric.reset();
  EXPECT_EQ(metric.compute(world()).weight, 0);
  EXPECT_THAT(error_at_compute(Summary(), [](Summary& other) { other.update(1.0, -2); }),
              HasSubstr("weights of 0 or more, got -2"));
}

TEST_F(Metrics, RememberAnUpdateThatWasRefused) {
  const auto says_it = AllOf(HasSubstr(last_rank()), HasSubstr("float32[2], got float32[3]"));
  EXPECT_THAT(error_at_compute(
                  Summary(),
                  [&](Summary& metric) {
                    EXPECT_THAT(error_of([&] { metric.update(floats({1, 2}), floats({1, 2, 3})); }),
                                says_it);
                  }),
              says_it);
}

TEST_F(Metrics, WithOtherOptionsDoNotMerge) {
  Classification three({.num_classes = 3});
  const Classification four({.num_classes = 4});
  const auto names_both = AllOf(HasSubstr("num_classes 3"), HasSubstr("num_classes 4"));
  EXPECT_THAT(error_of([&] { three.merge(four); }), names_both);
  LOCKSTEP_NEEDS_RANKS(> 1);
  EXPECT_THAT(error_of([&] { std::ignore = (is_last() ? four : three).compute(world()); }),
              names_both);
}

TEST(Report, PrintsAsATableAndAsJson) {
  Report report;
  report.add("samples", 3)
      .add("f1", 2.0 / 3)
      .add("auroc", NAN)
      .set_rows("class", {"cat", "\"dog\""});
  report.add_column("iou", std::vector{0.5, 1e-5});
  std::ostringstream text;
  text << report;
  EXPECT_EQ(text.str(),
            "samples          3\n"
            "f1          0.6667\n"
            "auroc    undefined\n"
            "\n"
            "class         iou\n"
            "cat        0.5000\n"
            "\"dog\"  1.0000e-05\n");
  EXPECT_EQ(report.json(), R"({"samples":3,"f1":0.6666666666666666,"auroc":null,"per_class":)"
                           R"([{"class":"cat","iou":0.5},{"class":"\"dog\"","iou":1e-05}]})");
  EXPECT_THAT(error_of([&] { std::ignore = report["f2"]; }), HasSubstr("samples, f1, auroc"));
  EXPECT_THAT(error_of([&] { report.add_column("dice", std::vector{0.5}); }),
              HasSubstr("expected 2 values"));
}

}  // namespace
}  // namespace lockstep::testing
