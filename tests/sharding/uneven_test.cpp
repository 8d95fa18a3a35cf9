// Small cases with known answers: unused parameters, uneven inputs and masked batches.

#include <sstream>

#include <torch/optim/sgd.h>
#include <torch/serialize/archive.h>

#include <lockstep/data_parallel.h>

#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

class TwoRanks : public ::testing::Test {
  void SetUp() override { LOCKSTEP_NEEDS_RANKS(== 2); }
};

TEST_F(TwoRanks, UnusedParametersDoNotDrift) {
  const std::vector abc{parameter(1), parameter(1), parameter(1)};
  DataParallel parallel(abc, world());
  torch::optim::SGD optimizer(abc, torch::optim::SGDOptions(0.1).weight_decay(0.5));
  parallel.backward(rank() == 0 ? 2 * abc[0] : 4 * abc[1], 1);
  EXPECT_TRUE(has_gradient(abc[0], 1));
  EXPECT_TRUE(has_gradient(abc[1], 2));
  EXPECT_FALSE(abc[2].grad().defined());
  optimizer.step();
  EXPECT_TRUE(same(at::stack(abc), at::tensor({0.85, 0.75, 1.0}, at::kDouble), 1e-12));

  const std::vector<UnusedParameter> unused = parallel.unused_parameters();
  ASSERT_EQ(unused.size(), 3);
  EXPECT_THAT(unused[0], ::testing::FieldsAre("0", ElementsAre(1)));
  EXPECT_THAT(unused[1], ::testing::FieldsAre("1", ElementsAre(0)));
  EXPECT_THAT(unused[2], ::testing::FieldsAre("2", ElementsAre(0, 1)));
}

TEST_F(TwoRanks, AParameterOfAnEarlierMicroBatchIsReduced) {
  const std::vector ab{parameter(1), parameter(1)};
  DataParallel parallel(ab, world());
  // The two micro-batches are two terms of one row's loss, so each has half of its weight.
  parallel.accumulate_sum(ab[0] * (rank() == 0 ? 2 : 6), 0.5);
  parallel.backward_sum(ab[1] * (rank() == 0 ? 1 : 3), 0.5);
  EXPECT_TRUE(has_gradient(ab[0], 4));
  EXPECT_TRUE(has_gradient(ab[1], 2));
  EXPECT_THAT(parallel.unused_parameters(), IsEmpty());
}

TEST_F(TwoRanks, TiedWeightsInRecomputedSegmentsCountOnce) {
  torch::nn::Module model;
  const at::Tensor weight = model.register_parameter("first", parameter(3));
  model.register_parameter("second", weight);
  DataParallel parallel(model, world());
  const auto scale = [&](const at::Tensor& x) { return weight * x; };
  parallel.backward(Recomputed::of(scale, Recomputed::of(scale, parameter(rank() + 1))), 1);
  EXPECT_TRUE(has_gradient(weight, 9));
  torch::optim::SGD({weight}, 0.1).step();

  model.to(at::kCPU);
  torch::serialize::OutputArchive saved;
  model.save(saved);
  std::stringstream file;
  saved.save_to(file);
  weight.detach().zero_();
  torch::serialize::InputArchive loaded;
  loaded.load_from(file);
  model.load(loaded);
  EXPECT_TRUE(model.named_parameters()["second"].is_same(weight));
  EXPECT_NEAR(weight.item<double>(), 2.1, 1e-12);
}

TEST_F(TwoRanks, StreamsOfDifferentLengths) {
  for (const bool accumulates : {false, true}) {
    const at::Tensor w = parameter(0);
    DataParallel parallel({w}, world());
    torch::optim::SGD optimizer({w}, 1);
    for (int left = rank() == 0 ? 3 : 2; world().any(left > 0); --left) {
      const double gradient = rank() == 0 ? 2 : 4;
      optimizer.zero_grad();
      if (left > 0 && accumulates) parallel.accumulate(w * gradient, 1);
      left > 0 ? parallel.backward(w * gradient, 1) : parallel.idle();
      optimizer.step();
    }
    EXPECT_EQ(w.item<double>(), -8);
  }
}

TEST_F(TwoRanks, UnequalTokenCounts) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  // A masked mean as users write it, which is 0/0 where nothing is left.
  const auto masked_mean = [&](double gradient, double tokens) {
    return w * gradient * tokens / tokens;
  };
  parallel.accumulate(rank() == 0 ? masked_mean(8, 1) : masked_mean(2, 2), rank() == 0 ? 1 : 2);
  const StepResult result = parallel.backward(masked_mean(2, rank()), rank());
  EXPECT_TRUE(has_gradient(w, 3.5));
  EXPECT_EQ(result.total_weight, 4);

  w.mutable_grad().reset();
  parallel.accumulate(masked_mean(8, 0), 0);
  EXPECT_EQ(parallel.backward(masked_mean(8, 0), 0).total_weight, 0);
  EXPECT_FALSE(w.grad().defined());
}

TEST_F(TwoRanks, TwentyFourRowsOutweighEight) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  parallel.backward(w * (rank() == 0 ? 1 : 5), rank() == 0 ? 24 : 8);
  EXPECT_TRUE(has_gradient(w, 2));
}

TEST(Uneven, ALossThatReachesNoParameterStillCounts) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  parallel.backward(rank() == 0 ? w * 12 : at::ones({}, doubles()), 1);
  EXPECT_TRUE(has_gradient(w, 12.0 / ranks()));
}

TEST(Uneven, AGradientFromAPlainBackwardIsAveraged) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  parallel.backward(w * 1, 1);
  if (rank() == 0) (w * 12).backward();
  parallel.backward(w * 2, 1);
  EXPECT_TRUE(has_gradient(w, 1 + 12.0 / ranks() + 2));
}

TEST(Uneven, LeavesOutsideTheModelGetTheirShareOfTheGradient) {
  const at::Tensor w = parameter(3);
  const at::Tensor input = parameter(1);
  DataParallel parallel({w}, world());
  parallel.backward(w * input, 1);
  EXPECT_TRUE(has_gradient(input, 3.0 / ranks()));
}

TEST(Uneven, ParametersThatNoRankUsesAreNamedOnce) {
  torch::nn::Module model;
  const at::Tensor used = model.register_parameter("used", parameter(1));
  const at::Tensor rare = model.register_parameter("rare", parameter(1));
  model.register_parameter("pooler", parameter(1));
  DataParallel parallel(model, world());
  ::testing::internal::CaptureStderr();
  for (int step = 0; step < 12; ++step) parallel.backward(step == 2 ? used * rare : used * 1, 1);
  const std::string printed = ::testing::internal::GetCapturedStderr();
  if (rank() == 0) {
    EXPECT_THAT(printed, HasSubstr("no rank used pooler in the first"));
  }
  EXPECT_EQ(std::ranges::count(printed, '\n'), rank() == 0 ? 1 : 0);
}

}  // namespace
}  // namespace lockstep::testing
