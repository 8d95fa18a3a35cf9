// What a step makes of its passes: their weights and scale, plain backward calls, and failures.

#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include <lockstep/sharded_optimizer.h>
#include <lockstep/synchronize_batch_norm.h>

#include "tests/support/allocators.h"
#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

TEST(PlainBackward, AShardedOptimizerRefusesWholeGradientsThatDiffer) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const at::Tensor w = at::ones({5}, doubles()).requires_grad_();
  DataParallel parallel({w}, world());
  ShardedOptimizer optimizer(parallel, {w}, torch::optim::SGDOptions(1), {.whole_gradients = true});
  const auto step_with_penalty = [&](double penalty) {
    optimizer.zero_grad();
    parallel.backward(w.sum(), 1);
    (w.sum() * penalty).backward();
    optimizer.step();
  };
  step_with_penalty(2);
  EXPECT_THAT(error_of([&] { step_with_penalty(rank()); }), HasSubstr("from a plain backward()"));
  EXPECT_TRUE(same(w, at::full_like(w, -2)));

  optimizer.zero_grad();
  stderr_of([&] { parallel.backward(w.sum(), 1); });
  if (!is_last()) optimizer.zero_grad();
  EXPECT_THAT(error_of([&] { parallel.backward(w.sum(), 1); }), HasSubstr("on some ranks only"));
}

TEST(PlainBackward, WithinAStepIsAddedOnce) {
  for (const bool is_sharded : {false, true}) {
    for (const bool ends_idle : {false, true}) {
      const at::Tensor w = at::ones({5}, doubles()).requires_grad_();
      const at::Tensor only_plain = at::ones({5}, doubles()).requires_grad_();
      DataParallel parallel({w, only_plain}, world(), {.bucket_bytes = 1});
      std::unique_ptr<torch::optim::Optimizer> optimizer =
          std::make_unique<torch::optim::SGD>(std::vector{w, only_plain}, 1);
      if (is_sharded) {
        optimizer = std::make_unique<ShardedOptimizer>(parallel, std::vector{w, only_plain},
                                                       torch::optim::SGDOptions(1));
      }
      if (rank() < 2) {
        parallel.accumulate(w.sum(), 4);
        (10 * (w + only_plain)).sum().backward();
      }
      ends_idle || rank() >= 2 ? parallel.idle() : parallel.backward(w.sum(), 4);
      EXPECT_NEAR(parallel.clip_grad_norm(100).item<double>(), std::sqrt(5 * (121 + 100)), 1e-9);
      optimizer->step();
      EXPECT_TRUE(same(w, at::full({5}, 1 - 11, at::kDouble), 1e-12));
      EXPECT_TRUE(same(only_plain, at::full({5}, 1 - 10, at::kDouble), 1e-12));
    }
  }
}

TEST(PlainBackward, BeforeAStepIsNotDilutedByAnIdleRank) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  if (rank() == 0) (10 * w).backward();
  rank() == 0 ? parallel.backward(w * 1, 4) : parallel.idle();
  EXPECT_TRUE(has_gradient(w, 11));
}

TEST(PlainBackward, ThatDiffersBetweenRanksIsNamed) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  parallel.accumulate(w * 1, 4);
  if (rank() == 0) (10 * w).backward();
  EXPECT_THAT(error_of([&] { parallel.idle(); }), HasSubstr("to give '0' the same gradient"));
  EXPECT_FALSE(w.grad().defined());

  (w * rank()).backward();
  EXPECT_EQ(stderr_of([&] { parallel.idle(); }).find("with equal weights") != std::string::npos,
            rank() == 0);
}

TEST(PlainBackward, AnotherModelsPassWithinAStepMustBeCleared) {
  const at::Tensor critic = parameter(1);
  const at::Tensor generator = parameter(1);
  DataParallel own({critic}, world());
  DataParallel other({generator}, world());
  for (const bool clears : {true, false}) {
    own.accumulate(critic * 3, 1);
    other.backward(generator * critic, 1);
    if (clears) critic.mutable_grad().reset();
    EXPECT_THAT(error_of([&] { own.idle(); }),
                HasSubstr(clears ? "nothing was thrown" : "another DataParallel"));
    EXPECT_TRUE(has_gradient(critic, 3));
  }
}

TEST(Sharded, ParametersThatShareMemoryGetBothUpdates) {
  const auto train = [](bool is_sharded) {
    const at::Tensor memory = at::arange(9, doubles());
    std::vector leaves{memory.slice(0, 0, 7).detach(), memory.slice(0, 0, 7).detach(),
                       memory.slice(0, 5).detach()};
    for (at::Tensor& leaf : leaves) leaf.requires_grad_();
    DataParallel parallel(leaves, world());
    const auto options = torch::optim::AdamOptions(0.1).weight_decay(0.5);
    std::unique_ptr<torch::optim::Optimizer> optimizer =
        std::make_unique<torch::optim::Adam>(leaves, options);
    if (is_sharded) optimizer = std::make_unique<ShardedOptimizer>(parallel, leaves, options);
    for (int step = 0; step < 3; ++step) {
      optimizer->zero_grad();
      parallel.backward((leaves[0].sin() + leaves[1].square()).sum() + leaves[2].sum(), 1);
      optimizer->step();
    }
    return memory;
  };
  EXPECT_TRUE(same(train(true), train(false), 1e-12));
}

TEST(Sharded, GradientsAddUpAcrossTheFreezingOfAnotherParameter) {
  const std::vector leaves{at::ones({5}, doubles()).requires_grad_(), parameter(1)};
  DataParallel parallel(leaves, world());
  ShardedOptimizer optimizer(parallel, leaves, torch::optim::SGDOptions(1));
  parallel.backward(leaves[0].sum() * 2, 1);
  leaves[1].requires_grad_(false);
  parallel.backward(leaves[0].sum() * 3, 1);
  optimizer.step();
  EXPECT_TRUE(same(leaves[0], at::full({5}, -4, at::kDouble), 1e-12));
}

TEST(Failures, AnExceptionWithoutWordsEndsTheStepOnAllRanks) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  for (const bool is_standard : {true, false}) {
    const at::Tensor loss = on_backward(w, [&] {
      if (is_last() && is_standard) throw std::runtime_error("");
      // NOLINTNEXTLINE(bugprone-std-exception-baseclass): what the test is about.
      if (is_last()) throw 1;
    });
    // Autograd's GPU threads pass on only what derives from std::exception.
    if (!is_standard && !device().is_cpu()) continue;
    EXPECT_THAT(error_of([&] { parallel.backward(loss, 1); }),
                AllOf(HasSubstr(last_rank()), HasSubstr("without a message")));
    EXPECT_FALSE(w.grad().defined());
  }
}

TEST(Failures, NoMemoryToOpenAStepLosesNoGradient) {
  const auto make = [] { return at::ones({777}).requires_grad_(); };
  const std::vector leaves{make(), make()};
  DataParallel parallel(leaves, world());
  parallel.backward((leaves[0] + leaves[1]).sum() * 2, 1);
  {
    const ShortMemory memory(leaves[0].nbytes(), is_last() ? 1 : 2);
    EXPECT_THAT(error_of([&] { parallel.idle(); }),
                AllOf(HasSubstr(last_rank()), HasSubstr("out of memory")));
  }
  for (const at::Tensor& leaf : leaves) EXPECT_TRUE(same(leaf.grad(), at::full({777}, 2.0F), 1e-6));
}

TEST(Scale, ALightFirstPassDoesNotInflateTheRest) {
  const at::Tensor w = at::ones({}, at::device(device()).dtype(at::kHalf)).requires_grad_();
  DataParallel parallel({w}, world());
  double largest = 0;
  const auto loss = [&] {
    at::Tensor result = w * 10;
    result.register_hook(
        [&](const at::Tensor& seed) { largest = std::max(largest, seed.item<double>()); });
    return result;
  };
  parallel.accumulate(loss(), 1);
  parallel.accumulate(loss(), 65'536);
  parallel.backward(loss(), 8192);
  EXPECT_NEAR(w.grad().item<double>(), 10, 0.02);
  EXPECT_LE(largest, 1);
}

TEST(Scale, LossScalingSkipsNoStepInEitherOrder) {
  for (const auto& [first, second] : {std::pair(2, 2048), {2048, 2}}) {
    const at::Tensor w = at::ones({}, device()).requires_grad_();
    DataParallel parallel({w}, world(), {.loss_scaling = LossScaling{.initial_scale = 1024}});
    for (int step = 0; step < 10; ++step) {
      w.mutable_grad().reset();
      parallel.accumulate(w.to(at::kHalf).to(at::kFloat), first);
      EXPECT_FALSE(parallel.backward(w.to(at::kHalf).to(at::kFloat), second).overflowed);
      EXPECT_NEAR(w.grad().item<double>(), 1, 1e-3);
    }
  }
}

TEST(Scale, PassesThroughSynchronisedLayersShareAReferenceThatGrows) {
  const auto make = [](at::Device place) {
    at::manual_seed(1);
    auto model = std::make_shared<torch::nn::Module>();
    model->register_parameter("w", at::randn({3, 3}));
    model->register_module("norm", torch::nn::BatchNorm1d(3));
    model->to(place, at::kDouble);
    return model;
  };
  double largest = 0;
  const auto loss_of = [&](torch::nn::Module& model, const at::Tensor& inputs) {
    const at::Tensor w = model.named_parameters()["w"];
    at::Tensor loss = model.children()[0]
                          ->as<torch::nn::BatchNorm1d>()
                          ->forward(inputs.to(w.device()).mm(w))
                          .sub(1)
                          .pow(3)
                          .mean();
    loss.register_hook(
        [&](const at::Tensor& seed) { largest = std::max(largest, seed.item<double>()); });
    return loss;
  };
  const auto model = make(device());
  const auto reference = make(at::kCPU);
  synchronize_batch_norm(*model, world());
  DataParallel parallel(*model, world());
  // All ranks have the first pass, and rank 0 has a second, which is heavier than that.
  const at::Tensor light = at::randn({ranks(), 2, 3}, at::kDouble);
  const at::Tensor heavy = at::randn({50, 3}, at::kDouble);
  if (rank() == 0) parallel.accumulate(loss_of(*model, light[0]), 2);
  rank() == 0 ? parallel.backward(loss_of(*model, heavy), 50)
              : parallel.backward(loss_of(*model, light[rank()]), 2);
  EXPECT_LE(largest, 1);
  ((loss_of(*reference, light.flatten(0, 1)) * 2 * ranks() + loss_of(*reference, heavy) * 50) /
   (2 * ranks() + 50))
      .backward();
  EXPECT_TRUE(same_gradients(model->parameters(), reference->parameters(), 1e-12));
}

TEST(Scale, SixteenBitGradientsAccumulateInFloat) {
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    for (const std::int64_t length : {1, 1 << 19}) {
      const at::Tensor w = at::ones({length}, at::device(device()).dtype(dtype)).requires_grad_();
      DataParallel parallel({w}, world());
      const int passes = length > 1 ? 3 : dtype == at::kHalf ? 2560 / ranks() : 512;
      for (int pass = 0; pass < passes; ++pass) parallel.accumulate(w.sum(), 1);
      parallel.idle();
      EXPECT_TRUE(same(w.grad(), at::ones_like(w), 0.016)) << dtype;
    }
  }
}

TEST(Scale, AParametersHookSeesThisRanksShare) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  w.register_hook([](const at::Tensor& gradient) { return gradient.clamp_max(1); });
  parallel.backward(w * 100, 1);
  EXPECT_TRUE(has_gradient(w, ranks()));
}

TEST(Scale, ALossOverTheGlobalBatchGetsAWarningAndHasARemedy) {
  LOCKSTEP_NEEDS_RANKS(== 2);
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  const at::Tensor z = w * (rank() + 1);
  const std::string printed = stderr_of([&] {
    std::ignore = world().all_gather(z.detach());
    EXPECT_EQ(world().all_gather(z).size(0), 2);
    std::ignore = world().all_gather_ragged(z.view({1}));
  });
  EXPECT_EQ(std::ranges::count(printed, '\n'), rank() == 0 ? 1 : 0);
  EXPECT_EQ(printed.find("autograd does not see") != std::string::npos, rank() == 0);

  std::vector<at::Tensor> parts = world().all_gather_ragged(z.detach().view({1}));
  parts[rank()] = z.view({1});
  const at::Tensor all = at::cat(parts);
  parallel.backward(at::outer(all, all).mean() * ranks(), 1);
  EXPECT_TRUE(has_gradient(w, 4.5));
}

TEST(TensorWeights, GiveWhatNumbersGiveAndTheMeanLoss) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world(), {.report_loss = true});
  for (const bool is_summed : {false, true}) {
    for (const bool accumulates : {false, true}) {
      // Rank r has r tokens, so rank 0's mean is 0/0. The last rank's weight is on the host.
      const at::Tensor tokens =
          at::full({1}, rank(), is_last() ? at::kCPU : device()).to(at::kLong);
      const at::Tensor sum = w * rank() * rank();
      w.mutable_grad().reset();
      if (accumulates && is_last()) parallel.accumulate(w * 5, at::tensor(2.0).to(device()));
      const StepResult step =
          is_summed ? parallel.backward_sum(sum, tokens) : parallel.backward(sum / rank(), tokens);
      const int last = ranks() - 1;
      const double total = last * ranks() / 2.0 + (accumulates ? 2 : 0);
      if (total == 0) continue;
      const double mean = (last * ranks() * (2 * last + 1) / 6.0 + (accumulates ? 10 : 0)) / total;
      EXPECT_TRUE(has_gradient(w, mean));
      EXPECT_NEAR(step.mean_loss.item<double>(), mean, 1e-12);
      const auto [total_weight, overflowed, mean_loss] = step;
      EXPECT_FALSE(overflowed);
      EXPECT_TRUE(device().is_cpu() || accumulates ? total_weight == total
                                                   : std::isnan(total_weight));
    }
  }
}

TEST(TensorWeights, OnTheGpuAreNotWaitedFor) {
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world(), {.buffers = Buffers::average, .report_loss = true});
  const at::Tensor mask = at::ones({3}, device());
  const auto steps = [&] {
    for (int step = 0; step < 3; ++step)
      is_last() ? parallel.idle() : parallel.backward(w * 2, mask.sum());
  };
  EXPECT_EQ(cost_of(steps).waits, 0);
  EXPECT_TRUE(has_gradient(w, 6));
}

TEST(TensorWeights, ThatAreBadAreNamed) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  EXPECT_THAT(error_of([&] { parallel.backward(w * 1, at::ones({is_last() ? 2 : 1})); }),
              AllOf(HasSubstr(last_rank()), HasSubstr("one real number, got float32[2]")));
  EXPECT_THAT(error_of([&] {
                parallel.backward(w * 1, at::full({}, is_last() ? -3 : 1, device()));
                std::ignore = w.item();
                parallel.idle();
              }),
              AllOf(HasSubstr(last_rank()), HasSubstr("0 or more, got -3")));
}

}  // namespace
}  // namespace lockstep::testing
