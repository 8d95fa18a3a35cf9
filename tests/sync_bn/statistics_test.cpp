// One synchronised layer against LibTorch's own on the whole batch.

#include <numeric>

#include <rapidcheck/gtest.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/any.h>

#include <lockstep/sync_batch_norm.h>
#include <lockstep/synchronize_batch_norm.h>

#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

nn::AnyModule stock_layer(std::size_t dimensions, const nn::BatchNormOptions& options) {
  if (dimensions == 4) return nn::AnyModule(nn::BatchNorm2d(options));
  if (dimensions == 5) return nn::AnyModule(nn::BatchNorm3d(options));
  return nn::AnyModule(nn::BatchNorm1d(options));
}

at::Tensor channels_last(const at::Tensor& tensor) {
  return tensor.movedim(1, -1).contiguous().movedim(-1, 1);
}

RC_GTEST_PROP(SyncBn, MatchesPlainBatchNormOnTheWholeBatch, ()) {
  const bool is_module = draw(0, 1) == 1;
  const bool affine = draw(0, 2) > 0;
  const bool tracks = draw(0, 2) > 0 || (!affine && !is_module);
  std::vector<std::int64_t> shape(draw(2, 5));
  for (std::int64_t& extent : shape) extent = draw(1, 3);
  const auto options =
      nn::BatchNormOptions(shape[1]).affine(affine).track_running_stats(tracks).momentum(
          draw(0, 2) == 0 ? std::nullopt : std::optional(0.3));
  nn::AnyModule reference = stock_layer(shape.size(), options);
  nn::AnyModule layer = is_module ? nn::AnyModule(SyncBatchNorm(options, world()))
                                  : stock_layer(shape.size(), options);
  reference.ptr()->to(at::kDouble);
  layer.ptr()->to(device(), at::kDouble);
  if (!is_module) synchronize_batch_norm(*layer.ptr(), world());

  at::manual_seed(draw(0, 1000));
  for (const auto& item : reference.ptr()->named_parameters()) {
    layer.ptr()->named_parameters()[item.key()].detach().copy_(item.value().detach().normal_());
  }
  for (int pass = 0; pass < 2; ++pass) {
    // LibTorch's layers reject one local value per channel, so they get no single rows.
    std::vector<std::int64_t> rows(ranks());
    for (std::int64_t& count : rows) count = draw(0, 3) * (is_module ? 1 : 2);
    rows[draw(0, ranks() - 1)] += 2;
    shape[0] = std::accumulate(rows.begin(), rows.end(), 0L);
    const at::Tensor whole = at::randn(shape, at::kDouble).mul(3).add(1).requires_grad_();
    const at::Tensor upstream = at::randn(shape, at::kDouble);
    const auto own = [&](const at::Tensor& tensor) {
      return tensor.detach().split_with_sizes(rows)[rank()];
    };
    const at::Tensor expected = reference.forward(whole);
    expected.backward(upstream);

    const bool is_channels_last = draw(0, 1) == 1;
    const at::Tensor input =
        (is_channels_last ? channels_last(own(whole)) : own(whole)).to(device()).requires_grad_();
    const at::Tensor output = layer.forward(input);
    output.backward(own(upstream).to(device()));
    LOCKSTEP_PROPERTY(same(output, own(expected), 1e-9));
    LOCKSTEP_PROPERTY(same(input.grad(), own(whole.grad()), 1e-9, 1e-9));
  }
  for (const at::Tensor& leaf : layer.ptr()->parameters()) world().all_reduce(leaf.grad());
  LOCKSTEP_PROPERTY(same_gradients(layer.ptr()->parameters(), reference.ptr()->parameters(), 1e-9));
  LOCKSTEP_PROPERTY(same_state(*layer.ptr(), *reference.ptr(), 1e-12));
  for (const at::Tensor& buffer : layer.ptr()->buffers())
    LOCKSTEP_PROPERTY(identical_on_all_ranks(buffer));
}

TEST(SyncBn, ALargeMeanDoesNotSwampASmallDeviation) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  for (const bool is_channels_last : {false, true}) {
    at::manual_seed(0);
    const at::Tensor whole = at::randn({8 * ranks(), 2, 32, 32}).mul(0.1).add(1e4);
    nn::BatchNorm2d layer(nn::BatchNormOptions(2).momentum(1));
    layer->to(device());
    synchronize_batch_norm(*layer, world());
    const at::Tensor own = whole.chunk(ranks())[rank()];
    const at::Tensor output = layer((is_channels_last ? channels_last(own) : own).to(device()));

    const auto [variance, mean] =
        at::var_mean(whole.to(at::kDouble), {0, 2, 3}, /*unbiased=*/true, /*keepdim=*/true);
    EXPECT_TRUE(same(layer->running_mean, mean.view(-1).to(at::kFloat), 2e-3));
    EXPECT_TRUE(same(layer->running_var, variance.view(-1).to(at::kFloat), 0, 1e-2));
    // Float resolves the input itself to a hundredth of a deviation.
    EXPECT_TRUE(same(output, own.sub(mean).div(variance.sqrt()).to(at::kFloat), 0.03));
    EXPECT_EQ(output.is_contiguous(at::MemoryFormat::ChannelsLast), is_channels_last);
  }
}

TEST(SyncBn, CostsOneCollectiveEachWayAndNeverWaitsForTheDevice) {
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  nn::BatchNorm1d layer(3);
  layer->to(device());
  synchronize_batch_norm(*layer, world());
  const at::Tensor input = at::randn({4, 3}).to(device()).requires_grad_();
  layer(input);  // The first use verifies the link.
  take_link_log();
  const std::int64_t before = host_synchronisations();
  layer(input).sum().backward();
  EXPECT_EQ(host_synchronisations(), before);
  EXPECT_THAT(take_link_log(), ElementsAre(HasSubstr("all_gather"), HasSubstr("all_reduce")));
}

class KnownAnswers : public ::testing::Test {
 protected:
  void SetUp() override {
    LOCKSTEP_NEEDS_RANKS(== 2);
    layer->to(device());
  }

  static at::Tensor column(const std::vector<float>& first, const std::vector<float>& second) {
    const std::vector<float>& own = rank() == 0 ? first : second;
    return at::tensor(own).view({std::ssize(own), 1}).to(device());
  }

  void expect_running(double mean, double variance, double tolerance = 1e-6) {
    EXPECT_NEAR(layer->running_mean.item<double>(), mean, tolerance);
    EXPECT_NEAR(layer->running_var.item<double>(), variance, tolerance);
  }

  SyncBatchNorm layer{nn::BatchNormOptions(1).eps(1e-12), world()};
};

TEST_F(KnownAnswers, AnEmptyBatch) {
  const at::Tensor input = column({1, 3}, {}).requires_grad_();
  const at::Tensor output = layer(input);
  output.sum().backward();
  EXPECT_TRUE(same(output, column({-1, 1}, {}), 1e-6));
  EXPECT_TRUE(same(input.grad(), column({0, 0}, {}), 1e-6));
  expect_running(0.2, 1.1);

  layer->zero_grad();
  layer(column({}, {}).requires_grad_()).sum().backward();
  expect_running(0.2, 1.1);
  EXPECT_TRUE(has_gradient(layer->weight, 0));
  EXPECT_TRUE(has_gradient(layer->bias, 0));
}

TEST_F(KnownAnswers, OneValuePerChannelAndUnequalCounts) {
  const at::Tensor input = column({0}, {4, 4, 4}).requires_grad_();
  const at::Tensor output = layer(input);
  output.backward(column({0}, {1, 0, 0}));
  EXPECT_TRUE(same(output, column({-1.732}, {0.577, 0.577, 0.577}), 1e-3));
  EXPECT_TRUE(same(input.grad(), column({0}, {0.385, -0.192, -0.192}), 1e-3));
  expect_running(0.3, 1.3);
  EXPECT_THAT(error_of([&] { layer(column({5}, {})); }),
              HasSubstr("more than one value per channel"));
}

TEST_F(KnownAnswers, HalfPrecision) {
  for (const std::int64_t count : {2, 70'000}) {
    layer->running_var.fill_(1);
    const at::Tensor input =
        column({300}, {-300}).repeat({count, 1}).to(at::kHalf).requires_grad_();
    const at::Tensor output = layer(input);
    output.backward(at::ones_like(output));
    EXPECT_TRUE(same(output, column({1}, {-1}).repeat({count, 1}).to(at::kHalf)));
    EXPECT_TRUE(same(input.grad(), at::zeros_like(input), 1e-4));
    const auto rows = static_cast<double>(2 * count);
    expect_running(0, 0.9 + 0.1 * 90'000 * rows / (rows - 1), /*tolerance=*/0.1);
  }
}

TEST_F(KnownAnswers, InputOfTheWrongShapeOnOneRankFailsOnAll) {
  EXPECT_THAT(error_of([&] { layer(at::ones({2, rank() + 1}, device())); }),
              AllOf(HasSubstr("rank 1"), HasSubstr("[N, 1, ...], got float32[2, 2]")));
}

TEST_F(KnownAnswers, AGradientOfAGradientIsRefused) {
  const at::Tensor loss = layer(column({1, 2}, {3}).requires_grad_()).square().sum();
  EXPECT_THAT(error_of([&] { loss.backward({}, true, /*create_graph=*/true); }),
              HasSubstr("create_graph"));
}

}  // namespace
}  // namespace lockstep::testing
