// Models that differ between ranks or change after wrapping, and steps that go wrong.

#include <fmt/format.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <lockstep/sharded_optimizer.h>

#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

struct Pair : torch::nn::Module {
  at::Tensor a = register_parameter("a", parameter(1));
  at::Tensor b = register_parameter("b", parameter(1));
  at::Tensor count = register_buffer("count", at::full({2}, rank(), device()));

  [[nodiscard]] at::Tensor loss() const { return 2 * a + 3 * b; }
};

class Changes : public ::testing::Test {
 protected:
  /// After whatever a test did, a step must work.
  void expect_a_sound_step() {
    model.zero_grad();
    parallel.backward(model.loss(), 1);
    EXPECT_TRUE(has_gradient(model.a, 2));
  }

  Pair model;
  DataParallel parallel{model, world(), {.bucket_bytes = 1}};
};

TEST_F(Changes, BuffersStartAsThoseOfRankZero) {
  EXPECT_TRUE(same(model.count, at::zeros({2}, at::kLong)));
}

TEST_F(Changes, FreezingAndUnfreezingAfterWrapping) {
  model.b.requires_grad_(false);
  expect_a_sound_step();
  EXPECT_FALSE(model.b.grad().defined());
  EXPECT_THAT(parallel.unused_parameters(), IsEmpty());

  model.b.requires_grad_(true);
  parallel.backward(model.b * rank(), 1);
  EXPECT_TRUE(has_gradient(model.b, (ranks() - 1) / 2.0));
  EXPECT_TRUE(has_gradient(model.a, 2));
}

TEST_F(Changes, ConvertingAfterWrapping) {
  expect_a_sound_step();
  model.zero_grad();
  model.to(at::kFloat);
  parallel.backward_sum(model.b * 4, rank() == 0 ? 5 - ranks() : 1);
  EXPECT_TRUE(has_gradient(model.b, ranks()));
}

TEST_F(Changes, FreezingOnOneRankNamesTheParameter) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  model.b.requires_grad_(!is_last());
  EXPECT_THAT(error_of([&] { parallel.backward(model.loss(), 1); }),
              AllOf(HasSubstr(last_rank()), HasSubstr("frozen parameter 'b'")));
  model.b.requires_grad_(true);
  expect_a_sound_step();
}

TEST_F(Changes, FreezingWithinAStepNamesTheParameter) {
  parallel.accumulate(model.loss(), 1);
  model.b.requires_grad_(false);
  EXPECT_THAT(error_of([&] { parallel.backward(model.loss(), 1); }), HasSubstr("'b' was frozen"));
  expect_a_sound_step();
}

TEST_F(Changes, AnExceptionInOneRanksBackwardReachesAllAndLosesNothing) {
  expect_a_sound_step();
  for (const bool while_accumulating : {false, true}) {
    const auto loss = [&](bool fails) {
      return on_backward(model.a, [fails] { TORCH_CHECK(!(fails && is_last()), "out of luck"); }) +
             model.b;
    };
    const auto step = [&] {
      parallel.accumulate(loss(while_accumulating), 1);
      parallel.backward(loss(!while_accumulating), 1);
    };
    EXPECT_THAT(error_of(step),
                AllOf(HasSubstr(last_rank()), HasSubstr("out of luck"), Not(HasSubstr("frame #"))));
    EXPECT_TRUE(has_gradient(model.a, 2));
  }
  expect_a_sound_step();
}

TEST(LargeGradients, SurviveAFailedPassAnOverflowAndKeptZeros) {
  at::Tensor leaf = at::ones({1 << 18}, device()).requires_grad_();
  DataParallel parallel({leaf}, world(), {.loss_scaling = LossScaling{}});
  const auto has = [&](double value) {
    return same(leaf.grad(), at::full_like(leaf, value), 1e-6);
  };
  parallel.backward(leaf.sum(), 1);

  const at::Tensor doomed = on_backward(leaf, [] { TORCH_CHECK(!is_last(), "out of luck"); });
  EXPECT_THAT(error_of([&] { parallel.backward(doomed.sum(), 1); }), HasSubstr("out of luck"));
  EXPECT_TRUE(has(1));

  leaf.mutable_grad().zero_();
  parallel.backward(leaf.sum() * 3, 1);
  EXPECT_NEAR(parallel.clip_grad_norm(512).item<double>(), 3 * 512, 1e-2);
  EXPECT_TRUE(has(1));

  EXPECT_TRUE(parallel.backward(leaf.sum() * (is_last() ? INFINITY : 1), 1).overflowed);
  EXPECT_FALSE(leaf.grad().defined());
}

TEST_F(Changes, ABadLossOrWeightOnOneRankFailsOnAll) {
  const auto error_for = [&](const at::Tensor& loss, double weight) {
    return error_of(
        [&] { is_last() ? parallel.backward(loss, weight) : parallel.backward(model.loss(), 1); });
  };
  EXPECT_THAT(error_for(model.loss(), -1), HasSubstr("a weight of 0 or more, got -1"));
  EXPECT_THAT(error_for(model.loss(), NAN), HasSubstr("got nan"));
  EXPECT_THAT(error_for(at::Tensor(), 1), HasSubstr("Call idle()"));
  EXPECT_THAT(error_for(model.loss().expand({3}), 1), HasSubstr("got float64[3]"));
  if (!device().is_cpu()) {
    EXPECT_THAT(error_for(model.loss().cpu(), 1), HasSubstr("got it on cpu"));
  }
  expect_a_sound_step();
}

TEST_F(Changes, ACollectiveThatAnIdleRankCannotJoinShowsBothSides) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const auto step = [&] {
    if (is_last()) {
      parallel.idle();
    } else {
      world().barrier("loss");
    }
  };
  EXPECT_THAT(error_of<MismatchError>(step),
              AllOf(HasSubstr("\"loss\""), HasSubstr(last_rank() + ": backward")));
  expect_a_sound_step();
}

TEST_F(Changes, VerifyReplicasNamesWhatHasDrifted) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  parallel.verify_replicas();
  model.count.add_(is_last() ? 1 : 0);
  EXPECT_THAT(error_of([&] { parallel.verify_replicas(); }),
              AllOf(HasSubstr(last_rank()), HasSubstr("buffer 'count'")));
  parallel.verify_replicas(world().split(is_last() ? 1 : 0));
  model.b.detach().add_(is_last() ? 1e-15 : 0);
  EXPECT_THAT(error_of([&] { parallel.verify_replicas(); }), HasSubstr("parameter 'b'"));
}

TEST_F(Changes, AnIdleRankThatSkipsZeroGradIsCaughtThoughShardedReplicasStayAlike) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const ShardedOptimizer optimizer(parallel, model.parameters(), torch::optim::SGDOptions(1));
  for (const bool set_to_none : {true, false}) {
    model.zero_grad();
    parallel.backward(model.loss(), 1);
    if (!is_last()) model.zero_grad(set_to_none);
    EXPECT_THAT(error_of([&] { is_last() ? parallel.idle() : parallel.backward(model.loss(), 1); }),
                HasSubstr("gradient of 'a' was cleared or changed on some ranks only"));
  }
}

TEST_F(Changes, AGradientFromAnotherWrappedModelMustBeCleared) {
  const at::Tensor generator = parameter(1);
  DataParallel other({generator}, world());
  other.backward(generator * model.loss(), 1);
  expect_a_sound_step();
  other.backward(generator * model.loss(), 1);
  EXPECT_THAT(error_of([&] { parallel.idle(); }),
              HasSubstr("'a' has a gradient from the backward of another"));
}

TEST(Wrapping, AParameterThatIsAddedLaterIsNamed) {
  const auto model = std::make_shared<Pair>();
  DataParallel parallel(*model, world());
  model->register_parameter("adapter", parameter(1));
  EXPECT_THAT(error_of([&] { parallel.backward(model->loss(), 1); }),
              HasSubstr("'adapter' was added"));
}

TEST_F(Changes, APlainBackwardInPlaceOfOursIsPointedOut) {
  ::testing::internal::CaptureStderr();
  model.loss().backward();
  model.loss().backward();
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "") << "the next step would share those";
  EXPECT_THAT(error_of([&] { parallel.clip_grad_norm(1); }),
              ::testing::ContainsRegex("in clip_grad_norm.1. at .*in place of loss.backward"));

  ::testing::internal::CaptureStderr();
  model.zero_grad();
  model.loss().backward();
  const std::string printed = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(printed.find("never shared") != std::string::npos, rank() == 0 && ranks() > 1)
      << printed;
}

TEST(Wrapping, AStepThatIsNeverEndedIsPointedOut) {
  const at::Tensor leaf = parameter(1);
  ::testing::internal::CaptureStderr();
  DataParallel({leaf}, world()).accumulate(leaf * 2, 1);
  const std::string printed = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(printed.find("step still open") != std::string::npos, rank() == 0) << printed;
}

TEST_F(Changes, WrappingAgainTakesOver) {
  expect_a_sound_step();
  parallel = DataParallel(model, world());
  expect_a_sound_step();
}

TEST(Wrapping, DifferentModelsAreRefusedByTheFirstParameterThatDiffers) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const auto error_for = [](const torch::nn::Linear& model) {
    return error_of([&] { DataParallel(*model, world()); });
  };
  EXPECT_THAT(error_for(torch::nn::Linear(2, is_last() ? 4 : 3)),
              HasSubstr("found the parameter 'weight' of float32[4, 2], where rank 0 has the "
                        "parameter 'weight' of float32[3, 2]"));
  EXPECT_THAT(error_for(torch::nn::Linear(torch::nn::LinearOptions(2, 3).bias(!is_last()))),
              HasSubstr("found nothing more, where rank 0 has the parameter 'bias'"));
}

TEST(Wrapping, AModelOnSeveralDevicesIsRefusedByName) {
  if (device().is_cpu()) GTEST_SKIP() << "needs a second device";
  Pair model;
  model.register_parameter("stray", at::ones({1}));
  EXPECT_THAT(error_of([&] { DataParallel(model, world()); }), HasSubstr("'stray' on cpu"));
}

TEST(Wrapping, SparseGradientsAreRefusedByName) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(5, 2).sparse(true));
  DataParallel parallel(*table, world());
  EXPECT_THAT(error_of([&] { parallel.backward(table(at::arange(2)).sum(), 1); }),
              HasSubstr("a sparse one for 'weight'"));
}

TEST(Wrapping, FrozenParametersTakeNoBucketMemory) {
  const at::Tensor adapter = at::ones({8}, device()).requires_grad_();
  const at::Tensor base = at::ones({1000, 8}, device());
  DataParallel parallel({base, adapter}, world());
  parallel.backward((base * adapter).sum(), 1);
  EXPECT_EQ(adapter.grad().storage().nbytes(), adapter.nbytes());
}

TEST(Wrapping, GradientsAndTheModelOutliveIt) {
  const at::Tensor w = parameter(1);
  DataParallel({w}, world().split(0)).backward(w * 5, 1);
  EXPECT_TRUE(has_gradient(w, 5));
  (w * 2).backward();
  EXPECT_TRUE(has_gradient(w, 7));
}

}  // namespace
}  // namespace lockstep::testing
