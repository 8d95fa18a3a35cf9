// Models that change after they were synchronised, and traces.

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>

#include <lockstep/data_parallel.h>
#include <lockstep/sync_batch_norm.h>
#include <lockstep/synchronize_batch_norm.h>

#include "tests/support/traced.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

class ChangedModel : public ::testing::Test {
 protected:
  ChangedModel() {
    at::manual_seed(1);
    inputs = at::randn({ranks(), 4, 3}, at::kDouble);
    reference->to(at::kDouble);
  }

  static torch::nn::BatchNorm1d make_layer() {
    torch::nn::BatchNorm1d layer(3);
    layer->to(device(), at::kDouble);
    return layer;
  }

  template <class Layer>
  ::testing::AssertionResult is_synchronised(Layer& layer) {
    const at::Tensor expected = reference(inputs.flatten(0, 1)).view_as(inputs)[rank()];
    return same(layer(inputs[rank()].to(device())), expected, 1e-12);
  }

  at::Tensor inputs;
  torch::nn::BatchNorm1d reference{3};
};

TEST_F(ChangedModel, ALayerWhoseStatisticsAreReplacedStaysSynchronised) {
  const auto check = [&](auto layer) {
    for (const double value : {1, 2}) {
      layer->running_mean = at::full({3}, value, doubles());
      layer->running_var = at::full({3}, value, doubles());
      reference->running_mean.fill_(value);
      reference->running_var.fill_(value);
      EXPECT_TRUE(is_synchronised(layer));
      EXPECT_TRUE(same(layer->running_mean, reference->running_mean, 1e-12));
      EXPECT_TRUE(same(layer->running_var, reference->running_var, 1e-12));
    }
  };
  torch::nn::BatchNorm1d plain = make_layer();
  synchronize_batch_norm(*plain, world());
  check(plain);
  SyncBatchNorm own(torch::nn::BatchNormOptions(3), world());
  own->to(device(), at::kDouble);
  check(own);
}

TEST_F(ChangedModel, AnIdleRankUpdatesTheStatisticsThatReplacedItsOwn) {
  torch::nn::BatchNorm1d layer = make_layer();
  synchronize_batch_norm(*layer, world());
  DataParallel parallel(*layer, world());
  layer->running_mean = at::zeros({3}, doubles());
  rank() == 0 ? parallel.backward(layer(inputs[0].to(device())).sum(), 4) : parallel.idle();
  EXPECT_TRUE(same(layer->running_mean, inputs[0].mean(0) * 0.1, 1e-12));
}

TEST_F(ChangedModel, ALayerThatIsAddedLaterIsSynchronisedUnlessItWasLetGo) {
  torch::nn::Sequential model;
  EXPECT_THAT(synchronize_batch_norm(*model.ptr(), world()), IsEmpty());
  torch::nn::BatchNorm1d added = make_layer();
  torch::nn::BatchNorm1d local = make_layer();
  torch::nn::BatchNorm1d outside = make_layer();
  model->push_back(added);
  model->push_back(local);
  desynchronize_batch_norm(*local);
  EXPECT_TRUE(is_synchronised(added));
  EXPECT_EQ(static_cast<bool>(is_synchronised(local)), ranks() == 1);
  EXPECT_EQ(static_cast<bool>(is_synchronised(outside)), ranks() == 1);
}

TEST_F(ChangedModel, AnIdleRankTellsApartTheAddedLayersOfTwoModels) {
  std::array<torch::nn::Sequential, 2> models;
  std::vector<torch::nn::BatchNorm1d> layers;
  for (torch::nn::Sequential& model : models) {
    synchronize_batch_norm(*model.ptr(), world());
    model->push_back(layers.emplace_back(make_layer()));
    std::ignore = layers.back()(at::zeros({2, 3}, doubles()));
  }
  DataParallel parallel(*models[0].ptr(), world());
  rank() == 0 ? parallel.backward(layers[0](inputs[0].to(device())).sum(), 4) : parallel.idle();
  EXPECT_TRUE(same(layers[0]->running_mean, inputs[0].mean(0) * 0.1, 1e-12));
  EXPECT_TRUE(same(layers[1]->running_mean, at::zeros({3}, at::kDouble), 0));
}

TEST(Traces, AreSynchronisedIfTheyTrainAndRefusedIfNot) {
  torch::jit::Module whole = make_script(at::kCPU, "True", "False");
  torch::jit::Module model = make_script(device(), "True", "False");
  // The flag of a trace is whatever it was when it was saved.
  model.eval();
  EXPECT_THAT(synchronize_batch_norm(model, world()), ElementsAre("norm"));
  const at::Tensor rows = at::arange(4 * ranks());
  EXPECT_TRUE(same(run_script(model, rows.chunk(ranks())[rank()]),
                   run_script(whole, rows).chunk(ranks())[rank()], 1e-12));

  torch::jit::Module frozen = make_script(device(), "False", "False");
  EXPECT_THAT(error_of([&] { synchronize_batch_norm(frozen, world()); }),
              AllOf(HasSubstr("'norm'"), HasSubstr("Call model.train() before torch.jit.trace")));
}

}  // namespace
}  // namespace lockstep::testing
