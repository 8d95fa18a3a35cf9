// Overlap, transfer in bfloat16, and mixed precision.

#include <chrono>
#include <thread>

#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <lockstep/autocast.h>
#include <lockstep/data_parallel.h>

#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

TEST(Overlap, BucketsLeaveDuringBackwardDespiteAnUnusedParameter) {
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  const std::vector leaves{parameter(1), parameter(1), parameter(1)};
  DataParallel parallel(leaves, world(), {.bucket_bytes = 1});
  std::vector<std::string> sent_by_then;
  for (int step = 0; step < 2; ++step) {
    take_link_log();
    // The unused one is the last, so the first step expects it first.
    parallel.backward(on_backward(leaves[0], [&] { sent_by_then = take_link_log(); }) * leaves[1],
                      1);
  }
  EXPECT_EQ(sent_by_then.size(), 1);
  EXPECT_EQ(take_link_log().size(), 1) << "the unused parameter should not travel";
}

/// Races with the thread that writes the value, on purpose.
[[gnu::no_sanitize_thread]] void wait_until_equal(const volatile double* value, double expected) {
  while (*value != expected) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

TEST(Overlap, HostBucketsAreSummedWhileBackwardRuns) {
  if (!device().is_cpu()) GTEST_SKIP() << "needs gradients on the host";
  // Within one machine, a large gradient waits for the end of the step.
  const std::int64_t length = world().node_count() > 1 ? 1 << 17 : 1;
  const std::vector leaves{parameter(1), at::ones({length}, at::kDouble).requires_grad_()};
  DataParallel parallel(leaves, world(), {.bucket_bytes = 1});
  const auto loss = [&](const std::function<void()>& at_the_end) {
    const at::Tensor made_first = on_backward(leaves[0], at_the_end);
    return made_first * leaves[1][0] * 28;
  };
  parallel.backward(loss([] {}), 1);
  // The same memory in the next step. Without overlap this wait would last until the test's
  // deadline.
  const auto* bucket = leaves[1].grad().const_data_ptr<double>();
  const auto wait_for_the_sum = [&] { wait_until_equal(bucket, 7 * ranks()); };
  for (const at::Tensor& leaf : leaves) leaf.mutable_grad().reset();
  parallel.backward_sum(loss(wait_for_the_sum), rank() == 0 ? 5 - ranks() : 1);
  EXPECT_TRUE(has_gradient(leaves[0], 7 * ranks()));
}

TEST(Overlap, AStepOnTheDeviceLinkNeverWaitsForTheDevice) {
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  torch::nn::Linear model(4, 4);
  model->to(device());
  DataParallel parallel(*model, world(), {.bucket_bytes = 1});
  const at::Tensor input = at::ones({2, 4}, device());
  const std::int64_t before = host_synchronisations();
  parallel.accumulate(model(input).sum(), 2);
  parallel.backward(model(input).sum(), 2);
  parallel.clip_grad_norm(1);
  EXPECT_EQ(host_synchronisations(), before);
  std::ignore = model->bias.grad()[0].item();
  EXPECT_EQ(host_synchronisations(), before + 1);
}

TEST(Bfloat16Transfer, HalvesTheTrafficAndKeepsReplicasIdentical) {
  at::manual_seed(0);
  const at::Tensor factors = at::rand({ranks(), 100}).add(1);
  const at::Tensor w = at::ones({100}, device()).requires_grad_();
  DataParallel parallel({w}, world(), {.bfloat16_transfer = true});
  take_link_log();
  parallel.backward((w * factors[rank()].to(device())).sum(), 1);
  EXPECT_TRUE(same(w.grad(), factors.mean(0), 0, 0.02));
  EXPECT_TRUE(identical_on_all_ranks(w.grad()));
  if (ranks() > 1) {
    EXPECT_TRUE(same(w.grad(), w.grad().to(at::kBFloat16).to(at::kFloat)));
  }
  if (on_mock_nccl()) {
    EXPECT_THAT(take_link_log(), ElementsAre(HasSubstr("bfloat16[100]")));
  }
}

TEST(MixedPrecision, AutocastTrainsInBothTypes) {
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    at::manual_seed(0);
    const at::Tensor inputs = at::randn({ranks(), 6, 8}).to(device());
    torch::nn::Linear model(8, 3);
    model->to(device());
    torch::nn::Linear reference(std::dynamic_pointer_cast<torch::nn::LinearImpl>(model->clone()));
    DataParallel parallel(*model, world(), {.loss_scaling = LossScaling{.initial_scale = 1024}});
    torch::optim::SGD optimizer(model->parameters(), 0.5);
    torch::optim::SGD plain(reference->parameters(), 0.5);
    // Several steps, since stale converted weights would show from the second.
    for (int step = 0; step < 3; ++step) {
      const auto loss = [&] {
        const Autocast autocast(device(), dtype);
        const at::Tensor output = model(inputs[rank()]);
        EXPECT_EQ(output.scalar_type(), dtype);
        return at::mse_loss(output, at::ones_like(output));
      };
      optimizer.zero_grad();
      EXPECT_FALSE(parallel.backward(loss(), 6).overflowed);
      optimizer.step();
      plain.zero_grad();
      reference(inputs).sub(1).square().mean().backward();
      plain.step();
    }
    EXPECT_TRUE(same_state(*model, *reference, dtype == at::kHalf ? 2e-3 : 2e-2));
    EXPECT_EQ(model(inputs[0]).scalar_type(), at::kFloat);
  }
}

TEST(MixedPrecision, LossScalingRescuesGradientsThatHalfWouldFlush) {
  for (const bool scales : {false, true}) {
    const at::Tensor w = at::ones({}, device()).requires_grad_();
    DataParallel parallel({w}, world(),
                          {.loss_scaling = scales ? std::optional(LossScaling{}) : std::nullopt});
    parallel.backward(w.to(at::kHalf).to(at::kFloat) * 1e-8, 1);
    EXPECT_NEAR(w.grad().item<double>(), scales ? 1e-8 : 0, 1e-10);
  }
}

TEST(MixedPrecision, AnInfinityOrANanOverflowsInEveryType) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    const at::Tensor w = at::ones({3}, at::device(device()).dtype(dtype)).requires_grad_();
    DataParallel parallel({w}, world(), {.loss_scaling = LossScaling{.initial_scale = 16}});
    for (const float value : {INFINITY, -INFINITY, NAN, 2.0F}) {
      w.mutable_grad().reset();
      const at::Tensor factors = at::tensor({-1.0F, value, 1.0F}).to(w.options());
      EXPECT_EQ(parallel.backward((w * factors).sum(), 1).overflowed, value != 2) << dtype << value;
    }
    EXPECT_TRUE(same(w.grad(), at::tensor({-1, 2, 1}).to(dtype), 0.02));
  }
}

TEST(Clipping, ByANormOfNanLeavesLaterStepsAlone) {
  const std::vector leaves{parameter(1), parameter(1)};
  DataParallel parallel(leaves, world());
  const auto norm_with = [&](double factor) {
    for (const at::Tensor& leaf : leaves) leaf.mutable_grad().reset();
    parallel.backward(leaves[0] * factor + leaves[1] * 4, 1);
    return parallel.clip_grad_norm(1).item<double>();
  };
  EXPECT_TRUE(std::isnan(norm_with(NAN)));
  EXPECT_NEAR(norm_with(3), 5, 1e-12);
}

TEST(MixedPrecision, AllRanksSkipAStepThatOverflowedOnOne) {
  const at::Tensor w = at::ones({}, device()).requires_grad_();
  DataParallel parallel({w}, world(),
                        {.loss_scaling = LossScaling{.initial_scale = 256, .growth_interval = 2}});
  torch::optim::SGD optimizer({w}, torch::optim::SGDOptions(1).weight_decay(0.5));
  const auto step = [&](double factor) {
    optimizer.zero_grad(/*set_to_none=*/false);
    const StepResult result = parallel.backward(w.to(at::kHalf).to(at::kFloat) * factor, 1);
    optimizer.step();
    return result.overflowed;
  };
  EXPECT_FALSE(step(0));
  EXPECT_TRUE(step(rank() == ranks() - 1 ? 1e4 : 1));
  EXPECT_EQ(w.item<double>(), 0.5);
  EXPECT_EQ(parallel.loss_scale(), 128);
  EXPECT_FALSE(step(0));
  EXPECT_FALSE(step(0));
  EXPECT_EQ(parallel.loss_scale(), 256);
}

}  // namespace
}  // namespace lockstep::testing
