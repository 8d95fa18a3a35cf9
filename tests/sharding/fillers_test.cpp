// A loop without weights and without a branch for idle ranks, against one process.

#include <torch/data/datasets/map.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <lockstep/lockstep.h>

#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

/// Batches of 7, 7 and 2 rows. LibTorch's BatchNorm1d needs two rows on a rank.
const SamplerOptions kWithFillers{.global_batch_size = 7, .min_rows_per_rank = 2, .fillers = true};

class Fillers : public ::testing::Test {
 protected:
  static torch::nn::Sequential make_model() {
    at::manual_seed(0);
    torch::nn::Sequential model(torch::nn::Linear(3, 4), torch::nn::BatchNorm1d(4),
                                torch::nn::Linear(4, 3));
    model->to(device(), at::kDouble);
    return model;
  }

  /// Four denominators, and a term of the parameters.
  at::Tensor loss_of(torch::nn::Sequential& model, const at::Tensor& rows) const {
    const at::Tensor x = inputs.index({rows}).to(device());
    const at::Tensor logits = model->forward(x);
    const at::Tensor mask = x.abs().gt(0.3);
    const at::Tensor classes = x.argmax(1).masked_fill(x.select(1, 0).lt(-1), -100);
    return at::cross_entropy_loss(logits, classes) / 2 + 0.3 * at::mse_loss(logits, x) +
           (logits.square() * mask).sum() / mask.sum() +
           at::cross_entropy_loss(logits, x.softmax(1)) +
           0.1 * model->parameters()[0].square().sum();
  }

  void SetUp() override {
    synchronize_batch_norm(*model, world());
    for (const at::Tensor& rows : at::arange(16).split(7)) loss_of(reference, rows).backward();
  }

  torch::nn::Sequential reference = make_model();
  torch::nn::Sequential model = make_model();
  at::Tensor inputs = at::randn({16, 3}, at::kDouble);
  DataParallel parallel{*model, world()};
  Sampler sampler{16, world(), kWithFillers};
};

TEST_F(Fillers, OfASamplerAddNothing) {
  Summary seen;
  for (const at::Tensor& rows : sampler.epoch(0)) {
    parallel.backward(loss_of(model, rows));
    seen.update(rows);
  }
  EXPECT_FALSE(is_filler());
  EXPECT_TRUE(same_gradients(model->parameters(), reference->parameters(), 1e-12));
  EXPECT_TRUE(same_state(*model, *reference, 1e-12));
  EXPECT_EQ(seen.compute(world()).sum, 15 * 16 / 2);
}

TEST_F(Fillers, OfALoaderAddNothingToAnAccumulatedStep) {
  using namespace torch::data;
  const DataLoader loader(
      datasets::TensorDataset(at::arange(16)).map(transforms::Stack<TensorExample>()), sampler,
      DataLoaderOptions().workers(1));
  int fillers = 0;
  for (const auto& batch : loader.epoch(0)) {
    parallel.accumulate(loss_of(model, batch->data));
    fillers += is_filler() ? 1 : 0;
  }
  parallel.idle();
  EXPECT_EQ(fillers, rank() == 0 ? 0 : rank() < 3 ? 1 : 3);
  EXPECT_TRUE(same_gradients(model->parameters(), reference->parameters(), 1e-12));
}

TEST_F(Fillers, ALossIsReadWithoutAWaitForTheGpu) {
  if (!on_mock_gpus()) GTEST_SKIP() << "needs the mock's counts";
  const at::Tensor rows = at::arange(4);
  parallel.backward(loss_of(model, rows));
  parallel.backward(loss_of(model, rows));
  const at::Tensor loss = loss_of(model, rows);
  EXPECT_EQ(cost_of([&] { parallel.backward(loss); }).waits, 0);
}

TEST(LossWithoutWeight, ASumOverANumberIsRefusedOnEveryRank) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const at::Tensor w = at::ones({2, 2}, doubles()).requires_grad_();
  DataParallel parallel({w}, world());
  const auto loss = [&] { return at::ones({4, 2}, doubles()).mm(w).sum() / 4; };
  EXPECT_THAT(error_of([&] { parallel.backward(loss()); }),
              AllOf(HasSubstr("a sum over the number 4"), HasSubstr("backward_sum(loss)")));
  parallel.backward_sum(loss());
  EXPECT_TRUE(has_gradient(w, ranks()));
}

TEST(PlainBackward, ThatAnOptimizerHasUsedIsStopped) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const at::Tensor w = parameter(1);
  const DataParallel parallel({w}, world());
  (w * 2).backward();
  w.detach().sub_(w.grad());
  w.mutable_grad().reset();
  EXPECT_THAT(error_of([&] { (w * 2).backward(); }), HasSubstr("Write parallel.backward(loss)"));
}

}  // namespace
}  // namespace lockstep::testing
