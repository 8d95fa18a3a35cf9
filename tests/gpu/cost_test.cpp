// What training and scoring ask of a GPU, in the mock's counts.

#include <iostream>

#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/optim.h>

#include <lockstep/lockstep.h>

#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

namespace optim = torch::optim;

class Cost : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!on_mock_gpus()) GTEST_SKIP() << "needs the mock's counts";
  }

  /// The first times make state, connect and arrange.
  static GpuCost steady_cost(const std::function<void()>& work) {
    work();
    work();
    return cost_of(work);
  }

  static void show(std::string_view what, std::int64_t kernels) {
    if (rank() == 0) std::cout << what << ": " << kernels << " kernels\n";
  }
};

TEST_F(Cost, ASynchronisedLayerAddsAtMostTwelveKernelsAndNoWait) {
  for (const auto& [layer_type, input_type] : {std::pair{at::kFloat, at::kFloat},
                                               {at::kDouble, at::kDouble},
                                               {at::kFloat, at::kHalf},
                                               {at::kBFloat16, at::kBFloat16}}) {
    for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
      torch::nn::BatchNorm2d layer(8);
      layer->to(device(), layer_type);
      const at::Tensor input =
          at::randn({4, 8, 5, 5}).to(device(), input_type).contiguous(format).requires_grad_();
      const at::Tensor upstream = at::ones_like(input);
      const auto pass = [&] {
        torch::autograd::grad({layer(input)}, {input, layer->weight, layer->bias}, {upstream});
      };
      const GpuCost plain = steady_cost(pass);
      synchronize_batch_norm(*layer, world());
      const GpuCost synchronised = steady_cost(pass);
      show(c10::str("more for a layer of ", layer_type, " on ", input_type, ", ", format),
           synchronised.kernels - plain.kernels);
      EXPECT_LE(synchronised.kernels, plain.kernels + 12);
      EXPECT_LE(synchronised.copies, plain.copies);
      EXPECT_EQ(synchronised.waits, 0);
    }
  }
}

/// Tensors of odd lengths, whose backward launches nothing, so that all the cost is Lockstep's.
struct ManyTensors {
  ManyTensors(int count, at::ScalarType dtype, const DataParallelOptions& options = {})
      : leaves(make_leaves(count, dtype)), parallel(leaves, world(), options) {
    for (const at::Tensor& leaf : leaves) gradients.push_back(at::ones_like(leaf));
  }

  struct Loss : torch::autograd::Function<Loss> {
    static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList leaves,
                              const ManyTensors* model) {
      context->saved_data["gradients"] = model->gradients;
      return at::empty({}, leaves.front().options());
    }
    static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                   const torch::autograd::variable_list& /*dy*/) {
      std::vector<at::Tensor> gradients = context->saved_data["gradients"].toTensorVector();
      gradients.emplace_back();
      return gradients;
    }
  };

  static std::vector<at::Tensor> make_leaves(int count, at::ScalarType dtype) {
    std::vector<at::Tensor> leaves(count);
    for (int i = 0; i < count; ++i)
      leaves[i] = at::ones({5 + i % 37}, at::device(device()).dtype(dtype)).requires_grad_();
    return leaves;
  }

  void backward() {
    for (const at::Tensor& leaf : leaves) leaf.mutable_grad().reset();
    parallel.backward(Loss::apply(at::TensorList(leaves), this), 1);
  }

  std::vector<at::Tensor> leaves;
  std::vector<at::Tensor> gradients;
  DataParallel parallel;
};

TEST_F(Cost, TheOptimizerLaunchesNoMoreFor300TensorsThanFor3) {
  const std::map<std::string, std::shared_ptr<optim::OptimizerOptions>> algorithms{
      {"AdamW", std::make_shared<optim::AdamWOptions>()},
      {"Adam", std::make_shared<optim::AdamOptions>(optim::AdamOptions().amsgrad(true))},
      {"SGD", std::make_shared<optim::SGDOptions>(optim::SGDOptions(0.1).momentum(0.9))},
      {"RMSprop", std::make_shared<optim::RMSpropOptions>(optim::RMSpropOptions().centered(true))},
      {"Adagrad", std::make_shared<optim::AdagradOptions>()}};
  for (const auto& [name, options] : algorithms) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const auto step_cost = [&](int count) {
        ManyTensors model(count, dtype);
        ShardedOptimizer optimizer(model.parallel, model.leaves, *options);
        model.backward();
        return steady_cost([&] { optimizer.step(); });
      };
      const GpuCost few = step_cost(3);
      const GpuCost many = step_cost(300);
      show(c10::str(name, " on 300 tensors of ", dtype), many.kernels);
      EXPECT_GT(few.kernels, 0);
      EXPECT_EQ(many.kernels, few.kernels) << name;
      EXPECT_EQ(many.copies, few.copies) << name;
      EXPECT_EQ(many.waits, 0) << name;
    }
  }
}

TEST_F(Cost, ClippingAndLossScalingLaunchNoMoreFor300TensorsThanFor3) {
  for (const bool is_sharded : {false, true}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
      const auto costs = [&](int count) {
        ManyTensors model(count, dtype, {.loss_scaling = LossScaling{}});
        std::optional<ShardedOptimizer> optimizer;
        if (is_sharded) optimizer.emplace(model.parallel, model.leaves, optim::SGDOptions(1));
        const GpuCost backward = steady_cost([&] { model.backward(); });
        return std::pair(backward, steady_cost([&] { model.parallel.clip_grad_norm(1); }));
      };
      const auto [few_scaled, few_clipped] = costs(3);
      const auto [many_scaled, many_clipped] = costs(300);
      show(c10::str("a scaled backward of ", dtype, is_sharded ? ", sharded" : ""),
           many_scaled.kernels);
      show(c10::str("clipping ", dtype, is_sharded ? ", sharded" : ""), many_clipped.kernels);
      EXPECT_EQ(many_scaled.kernels, few_scaled.kernels);
      EXPECT_EQ(many_clipped.kernels, few_clipped.kernels);
      EXPECT_EQ(many_clipped.copies, few_clipped.copies);
      EXPECT_EQ(many_clipped.waits, 0);
    }
  }
}

TEST_F(Cost, LargeShardedGradientsShareTheirBucketsCall) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  std::vector<at::Tensor> leaves(20);
  for (at::Tensor& leaf : leaves) leaf = at::ones({3 << 15}, device()).requires_grad_();
  DataParallel parallel(leaves, world());
  ShardedOptimizer optimizer(parallel, leaves, optim::AdamWOptions());
  take_link_log();
  parallel.backward(at::stack(leaves).sum(), 1);
  optimizer.step();
  EXPECT_THAT(take_link_log(), ElementsAre(HasSubstr("reduce_scatter"), HasSubstr("all_gather")));
}

TEST_F(Cost, GradientsAndTheirBucketsAreAligned) {
  ManyTensors model(10, at::kHalf, {.bucket_bytes = 30});
  const std::int64_t before = mock_count("nccl_misaligned_calls");
  model.backward();
  EXPECT_EQ(mock_count("nccl_misaligned_calls"), before);
  for (const at::Tensor& leaf : model.leaves)
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(leaf.grad().const_data_ptr()) % 16, 0);
}

TEST_F(Cost, NoUpdateWaitsWhereverItsLabelsAre) {
  const at::Tensor logits = at::randn({4, 3}).to(device());
  const at::Tensor images = at::randn({4, 3, 2, 2}).to(device());
  const at::Tensor on_host = at::tensor({1, 0, 1, 0}, at::kLong);
  for (const at::Tensor& labels : {on_host, on_host.pin_memory(), on_host.to(device())}) {
    const auto masks = [&](std::int64_t side) {
      return labels.view({4, 1, 1}).expand({4, side, side});
    };
    const std::map<std::string, std::function<void()>> updates{
        {"classes", [&] { Classification({.num_classes = 3}).update(logits, labels); }},
        {"top k", [&] { Classification({.num_classes = 3, .top_k = 2}).update(logits, labels); }},
        {"confusion", [&] { ConfusionMatrix({.num_classes = 3}).update(logits, labels); }},
        {"calibration", [&] { Calibration().update(logits, labels); }},
        {"probabilities", [&] { Calibration({.probabilities = true}).update(logits, labels); }},
        {"perplexity", [&] { Perplexity().update(logits, labels); }},
        {"pixels", [&] { Segmentation({.num_classes = 3}).update(images, masks(2)); }},
        {"upsampled",
         [&] { Segmentation({.num_classes = 3, .reduce_labels = true}).update(images, masks(8)); }},
        {"ranking", [&] { BinaryRanking().update(logits.select(1, 0), labels); }},
        {"summary", [&] { Summary().update(logits.select(1, 0), labels); }},
        {"top samples", [&] {
           TopSamples({.k = 2}).update(labels.repeat({2000}), logits.select(1, 0).repeat({2000}));
         }}};
    for (const auto& [name, update] : updates) {
      // So that a wait would have something to wait for.
      logits.add_(0);
      EXPECT_EQ(cost_of(update).waits, 0) << name << ", with labels on " << labels.device();
    }
  }
}

TEST_F(Cost, AnUpdateHasReadTheCallersPinnedLabelsWhenItReturns) {
  const at::Tensor labels = at::ones({4}, at::kLong).pin_memory();
  Classification scores({.num_classes = 2});
  scores.update(at::ones({4}, at::device(device()).dtype(at::kLong)), labels);
  labels.zero_();
  EXPECT_EQ(scores.compute(world()).accuracy, 1);
}

/// The most memory that `work` takes on the GPU, beside what was there.
std::int64_t scratch_of(const std::function<void()>& work) {
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device().type());
  const auto allocated = [&] {
    return allocator.getDeviceStats(device().index()).allocated_bytes[0];
  };
  allocator.resetPeakStats(device().index());
  const std::int64_t before = allocated().current;
  work();
  return allocated().peak - before;
}

TEST_F(Cost, AnUpdatesScratchFitsWhatEvaluateLeavesFree) {
  LOCKSTEP_NEEDS_RANKS(== 1);
  constexpr std::int64_t kLeftFree = 64 << 20;
  const at::Tensor logits = at::zeros({400, 30'000}, device());
  const at::Tensor words = at::zeros({400}, at::kLong);
  EXPECT_LE(scratch_of([&] { Calibration().update(logits, words); }), kLeftFree);
  EXPECT_LE(scratch_of([&] { Perplexity().update(logits, words); }), kLeftFree);
  EXPECT_LE(scratch_of(
                [&] { Classification({.num_classes = 30'000, .top_k = 5}).update(logits, words); }),
            kLeftFree);

  Segmentation pixels({.num_classes = 20});
  const at::Tensor images = at::zeros({24, 20, 8, 8}, device());
  EXPECT_LE(scratch_of([&] { pixels.update(images, at::zeros({24, 512, 512}, at::kLong)); }),
            kLeftFree);
  EXPECT_EQ(pixels.compute(world()).pixels, 24 * 512 * 512);
}

}  // namespace
}  // namespace lockstep::testing
