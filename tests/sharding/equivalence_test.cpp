// DataParallel against plain LibTorch in one process.

#include <rapidcheck/gtest.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <lockstep/data_parallel.h>
#include <lockstep/sampler.h>

#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

nn::Sequential make_network(std::uint64_t seed, at::Device place) {
  at::manual_seed(seed);
  nn::Sequential network(nn::Conv2d(2, 4, 3), nn::Tanh(), nn::Flatten(), nn::Linear(36, 16),
                         nn::Tanh(), nn::Linear(16, 3));
  network->to(place, at::kDouble);
  // Gradients must follow a parameter's strides.
  at::Tensor kernel = network->parameters().front();
  kernel.set_data(kernel.contiguous(at::MemoryFormat::ChannelsLast));
  return network;
}

class FiftySteps : public ::testing::TestWithParam<std::int64_t> {};

TEST_P(FiftySteps, GiveTheWeightsOfOneProcess) {
  constexpr std::int64_t kSamples = 103;
  at::manual_seed(0);
  const at::Tensor images = at::randn({kSamples, 2, 5, 5}, at::kDouble);
  const at::Tensor labels = at::randint(3, {kSamples}, at::kLong);
  const auto loss_of = [&](nn::Sequential& network, const at::Tensor& rows) {
    const at::Device place = network->parameters().front().device();
    return at::cross_entropy_loss(network->forward(images.index_select(0, rows).to(place)),
                                  labels.index_select(0, rows).to(place));
  };

  // Ranks start from different weights, and must take rank 0's.
  nn::Sequential model = make_network(rank(), device());
  nn::Sequential reference = make_network(0, at::kCPU);
  DataParallel parallel(*model, world(), {.bucket_bytes = 512});
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1e-2));
  torch::optim::AdamW plain(reference->parameters(), torch::optim::AdamWOptions(1e-2));
  const Sampler sampler(kSamples, world(), {.global_batch_size = GetParam(), .shuffle = true});

  for (std::int64_t step = 0; step < 50; ++step) {
    const at::Tensor rows =
        sampler.epoch(step / sampler.num_batches())[step % sampler.num_batches()];
    const bool keeps_zeros = step % 3 == 2;
    optimizer.zero_grad(/*set_to_none=*/!keeps_zeros);
    rows.numel() > 0 ? parallel.backward(loss_of(model, rows), static_cast<double>(rows.numel()))
                     : parallel.idle();
    const double norm = step % 2 == 0 ? parallel.clip_grad_norm(0.5).item<double>()
                                      : nn::utils::clip_grad_norm_(model->parameters(), 0.5);
    optimizer.step();

    plain.zero_grad();
    loss_of(reference, at::cat(world().all_gather_ragged(rows))).backward();
    EXPECT_NEAR(norm, nn::utils::clip_grad_norm_(reference->parameters(), 0.5), 1e-10);
    plain.step();
  }
  EXPECT_TRUE(same_state(*model, *reference, 1e-10));
  for (const at::Tensor& tensor : model->parameters()) EXPECT_TRUE(identical_on_all_ranks(tensor));
}

INSTANTIATE_TEST_SUITE_P(GlobalBatchOf, FiftySteps, ::testing::Values(17, 3));

/// One random pass: which parameters its loss uses, and how.
struct RandomPass {
  std::vector<int> used;
  double weight;
  bool is_summed;
  bool is_recomputed;

  static RandomPass draw(int parameters) {
    const auto below = [](int limit) { return rc::gen::resize(100, rc::gen::inRange(0, limit)); };
    return {*rc::gen::container<std::vector<int>>(*below(6), below(parameters)),
            static_cast<double>(*below(4)), *below(2) == 1, *below(3) == 2};
  }

  [[nodiscard]] at::Tensor mean_loss(const std::vector<at::Tensor>& parameters,
                                     bool may_recompute) const {
    at::Tensor value = at::full({}, 0.5, at::dtype(at::kDouble).device(parameters.front().device()))
                           .requires_grad_(!used.empty());
    for (const int index : used) {
      const auto layer = [leaf = parameters[index]](const at::Tensor& x) {
        return (leaf.to(at::kDouble) * x).sum().sin();
      };
      value = may_recompute && is_recomputed ? Recomputed::of(layer, value) : layer(value);
    }
    return value;
  }
};

std::vector<at::Tensor> make_parameters(at::Device place) {
  at::manual_seed(1);
  std::vector<at::Tensor> parameters;
  for (const std::int64_t length : {3, 1, 0, 7, 2, 5}) {
    parameters.push_back(at::randn({length}, at::kDouble).to(place).requires_grad_());
  }
  // On the host, one of 1 MiB is summed outside the buckets.
  if (device().is_cpu())
    parameters.push_back(at::randn({256, 512}, at::kDouble).div(400).t().requires_grad_());
  return parameters;
}

TEST(DataParallel, LargeGradientsThatShareMemoryAreSummedOnceEach) {
  const auto make = [] { return at::ones({1 << 18}, device()).requires_grad_(); };
  const std::vector leaves{make(), make()};
  DataParallel parallel(leaves, world());
  const auto loss = [&] {
    return (leaves[0].view({2, -1}) + leaves[1].view({2, -1})).mul(rank() + 1).sum();
  };
  for (const bool accumulates : {false, true}) {
    if (accumulates) parallel.accumulate(loss(), 1);
    parallel.backward(loss(), 1);
    for (const at::Tensor& leaf : leaves) {
      EXPECT_TRUE(same(leaf.grad(), at::full_like(leaf, (ranks() + 1) / 2.0), 1e-6));
      leaf.mutable_grad().reset();
    }
  }
}

RC_GTEST_PROP(DataParallel, AnyMixOfPassesGivesTheGradientOfOneProcess, ()) {
  const std::vector<at::Tensor> parameters = make_parameters(device());
  const std::vector<at::Tensor> reference = make_parameters(at::kCPU);
  DataParallel parallel(parameters, world(), {.bucket_bytes = *rc::gen::element(1, 40, 1000)});

  // Several steps, since each is laid out after the one before.
  for (int step = 0; step < 4; ++step) {
    const bool keeps_gradients = *rc::gen::element(false, false, true);
    for (std::size_t i = 0; i < parameters.size() && !keeps_gradients; ++i) {
      parameters[i].mutable_grad().reset();
      reference[i].mutable_grad().reset();
    }
    std::vector<std::vector<RandomPass>> passes(ranks());
    double total = 0;
    at::Tensor weighted = at::zeros({}, at::kDouble);
    for (auto& own : passes) {
      for (int count = *rc::gen::element(1, 0, 2, 3); count > 0; --count) {
        const RandomPass& pass =
            own.emplace_back(RandomPass::draw(static_cast<int>(parameters.size())));
        total += pass.weight;
        weighted = weighted + pass.mean_loss(reference, false) * pass.weight;
      }
    }
    if (total > 0 && weighted.requires_grad()) (weighted / total).backward();

    const bool ends_idle = *rc::gen::element(false, false, true) || passes[rank()].empty();
    StepResult result;
    for (const RandomPass& pass : passes[rank()]) {
      const at::Tensor loss = pass.mean_loss(parameters, true) * (pass.is_summed ? pass.weight : 1);
      if (&pass == &passes[rank()].back() && !ends_idle) {
        result = pass.is_summed ? parallel.backward_sum(loss, pass.weight)
                                : parallel.backward(loss, pass.weight);
      } else {
        pass.is_summed ? parallel.accumulate_sum(loss, pass.weight)
                       : parallel.accumulate(loss, pass.weight);
      }
    }
    if (ends_idle) result = parallel.idle();

    LOCKSTEP_PROPERTY(::testing::AssertionResult(result.total_weight == total));
    LOCKSTEP_PROPERTY(same_gradients(parameters, reference, 1e-12));
    for (const at::Tensor& leaf : parameters)
      LOCKSTEP_PROPERTY(identical_on_all_ranks(leaf.grad()));
  }
}

TEST(DataParallel, TakesATorchScriptModule) {
  torch::jit::Module model("Line");
  model.register_parameter("slope", parameter(rank() + 2), /*is_buffer=*/false);
  model.register_buffer("offset", at::full({}, rank(), doubles()));
  model.define("def forward(self, x):\n  return self.slope * x + self.offset\n");
  DataParallel parallel(model, world());

  const at::Tensor output = model.forward({at::full({}, rank(), doubles())}).toTensor();
  EXPECT_EQ(output.item<double>(), 2 * rank());
  parallel.backward(output, 1);
  EXPECT_TRUE(has_gradient(model.attr("slope").toTensor(), (ranks() - 1) / 2.0));
}

TEST(DataParallel, TakesParametersOfSeveralTypes) {
  std::vector<at::Tensor> parameters;
  at::Tensor loss = at::zeros({}, device());
  for (const at::ScalarType dtype :
       {at::kFloat, at::kBFloat16, at::kDouble, at::kHalf, at::kFloat}) {
    parameters.push_back(at::ones({5}, at::dtype(dtype).device(device())).requires_grad_());
  }
  DataParallel parallel(parameters, world());
  for (const at::Tensor& leaf : parameters) loss = loss + leaf.sum().to(at::kFloat) * (2 * rank());
  // A total weight of 4 keeps every share exact.
  parallel.backward_sum(loss, rank() == 0 ? 5 - ranks() : 1);
  for (const at::Tensor& leaf : parameters)
    EXPECT_TRUE(has_gradient(leaf, ranks() * (ranks() - 1) / 4.0));
}

}  // namespace
}  // namespace lockstep::testing
