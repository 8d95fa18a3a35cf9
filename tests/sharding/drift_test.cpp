// Replicas that come to differ, in their parameters or their buffers.

#include <ATen/Parallel.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/sgd.h>

#include <lockstep/data_parallel.h>

#include "sharding/src/tensors/checksum.h"
#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

class Drift : public ::testing::Test {
 protected:
  void SetUp() override { LOCKSTEP_NEEDS_RANKS(> 1); }

  /// The error that ends 100 steps.
  static std::string error_within_100(const std::function<void(int)>& step) {
    return error_of([&] {
      for (int count = 0; count < 100; ++count) step(count);
    });
  }
};

TEST_F(Drift, AForwardPassThatEditsAWeight) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(ranks(), 1).max_norm(1));
  table->weight.detach().fill_(4);
  table->to(device());
  DataParallel parallel(*table, world());
  torch::optim::SGD optimizer(table->parameters(), 0.1);
  int steps = 0;
  EXPECT_THAT(error_within_100([&](int /*count*/) {
                optimizer.zero_grad();
                parallel.backward(table(at::tensor({rank()}).to(device(), at::kLong)).sum(), 1);
                optimizer.step();
                ++steps;
              }),
              AllOf(HasSubstr("parameter 'weight'"), HasSubstr("max_norm")));
  EXPECT_LT(steps, 3);
}

TEST_F(Drift, ARankThatSkipsItsUpdateOrItsZeroGrad) {
  for (const bool skips_update : {true, false}) {
    const at::Tensor w = parameter(1);
    DataParallel parallel({w}, world());
    torch::optim::SGD optimizer({w}, 0.1);
    EXPECT_THAT(error_within_100([&](int count) {
                  const bool rests = is_last() && count % 10 == 1;
                  if (!rests || skips_update) optimizer.zero_grad();
                  rests ? parallel.idle() : parallel.backward(w * 1, 1);
                  if (!rests || !skips_update) optimizer.step();
                }),
                AllOf(HasSubstr(last_rank() + ", in backward"), HasSubstr("parameter '0'")));
  }
}

TEST_F(Drift, OneBitAnywhereAtAnyTime) {
  // Among ranks with different thread counts, one bit would pass for rounding.
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const std::vector leaves{parameter(1), at::ones({301, 333}, device()).t(),
                           at::ones({100'001}, at::device(device()).dtype(at::kBFloat16))};
  DataParallel parallel(leaves, world());
  const auto step = [&](int /*count*/) {
    leaves[0].mutable_grad().reset();
    parallel.backward(leaves[0] * 1, 1);
  };
  for (const auto& [leaf, byte] : {std::pair(1, 0), {1, 200'001}, {2, 200'001}, {0, 0}}) {
    const at::Tensor bits =
        leaves[leaf].detach().as_strided({leaves[leaf].numel()}, {1}).view(at::kByte)[byte];
    if (is_last()) bits.bitwise_xor_(1);
    EXPECT_THAT(error_within_100(step), HasSubstr("parameter '" + std::to_string(leaf) + "'."));
    if (is_last()) bits.bitwise_xor_(1);
  }
  EXPECT_EQ(error_within_100(step), "nothing was thrown");
  at::set_num_threads(threads);
}

TEST_F(Drift, IsAllowedOnRequest) {
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world(), {.check_replicas = false});
  w.detach().add_(rank());
  EXPECT_EQ(error_within_100([&](int /*count*/) { parallel.idle(); }), "nothing was thrown");
  EXPECT_EQ(w.item<double>(), 1 + rank());
}

TEST_F(Drift, ByRoundingOnUnlikeRanksIsNamedAndUndone) {
  const int threads = at::get_num_threads();
  if (is_last()) at::set_num_threads(threads + 1);
  const at::Tensor w = at::ones({3}, is_last() ? at::kCPU : device()).requires_grad_();
  DataParallel parallel({w}, world());
  const auto step = [&](int /*count*/) { parallel.backward(w.square().sum(), 1); };
  for (const bool is_first : {true, false}) {
    if (is_last()) w.detach().add_(1e-6);
    const std::string printed =
        stderr_of([&] { EXPECT_EQ(error_within_100(step), "nothing was thrown"); });
    EXPECT_EQ(printed.find("parameter '0'. The ranks differ") != std::string::npos, is_first);
    EXPECT_TRUE(same(w, at::ones({3})));
  }
  if (is_last()) w.detach().add_(0.01);
  EXPECT_THAT(error_within_100(step), HasSubstr("have drifted"));
  at::set_num_threads(threads);
}

TEST_F(Drift, TheCheckNeverWaitsForTheGpuAndLaunchesLittle) {
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  const auto cost = [](bool checks) {
    const std::vector leaves{parameter(1), at::ones({1 << 18}, device())};
    DataParallel parallel(leaves, world(), {.check_replicas = checks});
    return cost_of([&] {
      for (int step = 0; step < 160; ++step) parallel.backward(leaves[0] * 1, 1);
    });
  };
  const GpuCost without = cost(false);
  const GpuCost with = cost(true);
  EXPECT_EQ(with.waits, 0);
  EXPECT_GT(with.kernels, without.kernels);
  EXPECT_LE(with.kernels, without.kernels + 8);
  EXPECT_EQ(with.nccl_calls, without.nccl_calls);
}

/// Its buffer follows the data.
struct Follower : torch::nn::Module {
  at::Tensor loss(double x) {
    code.mul_(0.5).add_(x / 2);
    calls.add_(1);
    return w * 1;
  }

  at::Tensor w = register_parameter("w", parameter(1));
  at::Tensor code = register_buffer("code", at::zeros({}, doubles()));
  at::Tensor mask = register_buffer("mask", at::tensor({0.1, -HUGE_VAL}, at::kDouble).to(device()));
  at::Tensor calls = register_buffer("calls", at::zeros({}, at::kLong));
};

TEST_F(Drift, BuffersThatDifferGetOneWarningByName) {
  for (const Buffers buffers : {Buffers::checked, Buffers::local}) {
    Follower model;
    const auto norm = model.register_module("norm", torch::nn::BatchNorm1d(1));
    norm->to(device());
    DataParallel parallel(model, world(), {.buffers = buffers});
    const std::string printed = stderr_of([&] {
      for (int step = 0; step < 200; ++step) {
        const at::Tensor output = norm->forward(at::arange(2.0, device()).add(rank()).view({2, 1}));
        parallel.backward(model.loss(2 + 8 * rank()) + output.sum(), 1);
      }
    });
    const bool warns = buffers == Buffers::checked && rank() == 0;
    EXPECT_EQ(std::ranges::count(printed, '\n'), warns ? 1 : 0) << printed;
    EXPECT_EQ(printed.find("buffer 'code', 'norm.running_mean'.") != std::string::npos, warns);
  }
}

TEST_F(Drift, BuffersAreSentFromRankZeroOrAveragedByWeight) {
  for (const Buffers buffers : {Buffers::broadcast, Buffers::average}) {
    Follower model;
    DataParallel parallel(model, world(), {.buffers = buffers});
    // One row of 2 and three of 10, whose mean is 8.
    for (int step = 0; step < 2; ++step)
      rank() < 2 ? parallel.backward(model.loss(2 + 8 * rank()), 1 + 2 * rank()) : parallel.idle();
    EXPECT_EQ(model.code.item<double>(), buffers == Buffers::average ? 6 : 1.5);
    EXPECT_EQ(model.calls.item<std::int64_t>(), 2);
    EXPECT_TRUE(same(model.mask, Follower().mask));
  }
}

TEST_F(Drift, ABufferThatTorchScriptReplacesIsFollowed) {
  torch::jit::Module model("Counter");
  model.register_parameter("w", parameter(1), /*is_buffer=*/false);
  model.register_buffer("sum", at::zeros({}, doubles()));
  model.define("def forward(self, x: int):\n  self.sum = self.sum + x\n  return self.w * 1\n");
  DataParallel parallel(model, world(), {.buffers = Buffers::broadcast});
  parallel.backward(model.forward({rank() + 1}).toTensor(), 1);
  EXPECT_EQ(model.attr("sum").toTensor().item<double>(), 1);
  model.forward({rank()});
  EXPECT_THAT(error_of([&] { parallel.verify_replicas(); }), HasSubstr("buffer 'sum'"));
}

TEST(Checksum, IsWhatTheManualDefinesOnAnyDeviceAndInAnyPieces) {
  // Computed in Python from docs/reference/formats.md.
  const at::Tensor bytes = at::arange(9'000'001).mul(37).remainder(251).to(at::kByte).to(device());
  constexpr std::uint64_t kExpected = 0x7bf1f00b4f150b04;
  EXPECT_EQ(detail::checksums_of(std::array{detail::NamedTensor{"", bytes}}).front(), kExpected);
  const std::vector<detail::Bytes> pieces{
      {bytes.cpu(), {0, 3}}, {bytes, {3, 3}}, {bytes, {3, 5000}}, {bytes, {5000, bytes.numel()}}};
  EXPECT_EQ(detail::Checksum(pieces).value(), kExpected);
}

}  // namespace
}  // namespace lockstep::testing
