// Which layers are synchronised, and when.

#include <sstream>

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/instancenorm.h>
#include <torch/serialize.h>

#include <lockstep/sync_batch_norm.h>
#include <lockstep/synchronize_batch_norm.h>

#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

/// Two rows that depend on the rank. The world's mean is (ranks - 1) / 2.
at::Tensor rows() {
  return at::tensor({-1.0F, 1.0F}).view({2, 1}).add(rank()).to(device());
}

/// Whether a layer's output for `rows()` was normalised by the world's statistics.
bool spans_the_world(const at::Tensor& output) {
  const double deviation = std::sqrt(1 + (ranks() * ranks() - 1) / 12.0);
  return same(output, rows().sub((ranks() - 1) / 2.0).div(deviation), 1e-4);
}

bool is_local(const at::Tensor& output) {
  return same(output, rows().sub(rank()), 1e-4);
}

TEST(FailureEnded, PerNodeBatchNormRejectsFourRanksOnANodeOfFour) {
  if (world().node_count() > 1) GTEST_SKIP() << "needs one node";
  for (const Group& group : {world().node(), world().split_every(ranks())}) {
    nn::BatchNorm1d layer(1);
    layer->to(device());
    synchronize_batch_norm(*layer, group);
    EXPECT_TRUE(spans_the_world(layer(rows())));
  }
}

struct Derived : nn::BatchNorm1dImpl {
  Derived() : nn::BatchNorm1dImpl(1) {}
};

struct Nested : nn::Module {
  nn::BatchNorm1d member = register_module("member", nn::BatchNorm1d(1));
  nn::Sequential chain = register_module("chain", nn::Sequential(nn::BatchNorm1d(1)));
  nn::ModuleList list = register_module("list", nn::ModuleList(nn::BatchNorm1d(1), member));
  std::shared_ptr<Derived> derived = register_module("derived", std::make_shared<Derived>());
  nn::BatchNorm1d untracked = register_module(
      "untracked", nn::BatchNorm1d(nn::BatchNormOptions(1).track_running_stats(false)));
  nn::InstanceNorm1d other = register_module(
      "other", nn::InstanceNorm1d(nn::InstanceNormOptions(1).track_running_stats(true)));

  std::vector<at::Tensor> outputs() {
    return {member(rows()), chain->forward(rows()), list[0]->as<nn::BatchNorm1d>()->forward(rows()),
            derived->forward(rows()), untracked(rows())};
  }
};

class Layers : public ::testing::Test {
 protected:
  void SetUp() override {
    names = synchronize_batch_norm(model, world());
    model.to(device());
  }

  Nested model;
  std::vector<std::string> names;
};

TEST_F(Layers, OfEveryKindAreTakenInPlace) {
  EXPECT_THAT(names, ElementsAre("member", "chain.0", "list.0", "derived", "untracked"));
  for (const at::Tensor& output : model.outputs()) EXPECT_TRUE(spans_the_world(output));
}

TEST_F(Layers, AreSynchronisedWithoutGradientsToo) {
  {
    const at::NoGradGuard no_grad;
    EXPECT_TRUE(spans_the_world(model.member(rows())));
  }
  const c10::InferenceMode inference;
  EXPECT_TRUE(spans_the_world(model.member(rows())));
}

TEST_F(Layers, OfOtherModelsAreLeftAlone) {
  Nested other;
  other.to(device());
  const auto copy = model.member->clone();
  if (rank() != 0) return;
  for (const at::Tensor& output : other.outputs()) EXPECT_TRUE(is_local(output));
  EXPECT_TRUE(is_local(copy->as<nn::BatchNorm1d>()->forward(rows())));
}

TEST_F(Layers, CanBeMadeLocalAgain) {
  desynchronize_batch_norm(model);
  for (const at::Tensor& output : model.outputs()) EXPECT_TRUE(is_local(output));
}

TEST_F(Layers, InEvaluationModeNeverCommunicate) {
  model.member(rows());
  model.member->running_mean.fill_(2);
  model.member->running_var.fill_(4);
  model.eval();
  if (rank() == 0) {
    EXPECT_NEAR(model.member(at::full({1, 1}, 6.0F, device())).item<double>(), 2, 1e-4);
    EXPECT_TRUE(is_local(model.untracked(rows())));
  }
  world().barrier();
  model.train();
  EXPECT_TRUE(spans_the_world(model.member(rows())));
}

TEST_F(Layers, ThatDifferBetweenRanksAreBothNamed) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  EXPECT_THAT(error_of<MismatchError>(
                  [&] { rank() == 0 ? model.member(rows()) : model.chain->forward(rows()); }),
              AllOf(HasSubstr("batch_norm \"member\""), HasSubstr("batch_norm \"chain.0\"")));
}

TEST_F(Layers, SaveAsPlainOnesDo) {
  SyncBatchNorm module(1, world());
  module->to(device());
  module(rows());
  model.member(rows());
  for (const auto& saved :
       std::vector<std::shared_ptr<nn::Module>>{module.ptr(), model.member.ptr()}) {
    std::stringstream file;
    saved->to(at::kCPU);
    torch::save(saved, file);
    nn::BatchNorm1d plain(1);
    torch::load(plain, file, at::Device(at::kCPU));
    EXPECT_TRUE(same_state(*plain, *model.member, 1e-6));
  }
}

TEST(Unrecognisable, LayerIsRefusedByName) {
  const auto bare = nn::BatchNormOptions(1).affine(false).track_running_stats(false);
  nn::Sequential model{nn::BatchNorm1d(1), nn::BatchNorm1d(bare)};
  EXPECT_THAT(error_of([&] { synchronize_batch_norm(*model, world()); }),
              AllOf(HasSubstr("'1' has neither"), HasSubstr("lockstep::SyncBatchNorm")));
  EXPECT_TRUE(spans_the_world(SyncBatchNorm(bare, world())(rows())));
}

TEST(Module, JoinsTheGroupThatItsModelIsGiven) {
  nn::Sequential model(SyncBatchNorm(1, world().split_every(1)));
  model->to(device());
  EXPECT_TRUE(is_local(model->forward(rows())));
  EXPECT_THAT(synchronize_batch_norm(*model, world()), ElementsAre("0"));
  EXPECT_TRUE(spans_the_world(model->forward(rows())));
  EXPECT_TRUE(spans_the_world(model->clone()->as<nn::Sequential>()->forward(rows())));
}

TEST(TorchScript, IsTakenInPlace) {
  torch::jit::Module norm("BatchNorm1d");
  norm.register_attribute("training", c10::BoolType::get(), true);
  norm.register_buffer("running_mean", at::zeros({1}, device()));
  norm.register_buffer("running_var", at::ones({1}, device()));
  norm.define(R"(
def forward(self, x):
  return torch.batch_norm(x, None, None, self.running_mean, self.running_var, self.training, 1.0, 1e-5, True)
)");
  torch::jit::Module model("Net");
  model.register_module("norm", norm);
  model.define(
      "def forward(self, x):\n  return self.norm.forward((x * 2).neg().neg() / "
      "2).add(1).sub(1).mul(2).div(2)\n");
  // It has been optimised already, as the model of a user who tried it first would be.
  for (int run = 0; run < 4; ++run) model.forward({rows().requires_grad_()});

  EXPECT_THAT(synchronize_batch_norm(model, world()), ElementsAre("norm"));
  // Several runs, since TorchScript optimises a graph after profiling it.
  for (int run = 0; run < 4; ++run) {
    EXPECT_TRUE(spans_the_world(model.forward({rows().requires_grad_()}).toTensor()));
  }
  EXPECT_NEAR(norm.attr("running_mean").toTensor().item<double>(), (ranks() - 1) / 2.0, 1e-6);
  desynchronize_batch_norm(model);
  EXPECT_TRUE(is_local(model.forward({rows()}).toTensor()));
}

TEST(RunningStatistics, OfSmallerGroupsAverageByTheBatchesThatTheySaw) {
  nn::BatchNorm1d layer(nn::BatchNormOptions(1).momentum(1));
  layer->to(device());
  synchronize_batch_norm(*layer, world().split_every(1));
  average_running_statistics(*layer, world());
  EXPECT_EQ(layer->running_var.item<double>(), 1);

  // Rank r sees r + 1 batches, whose mean is r.
  for (int batch = 0; batch <= rank(); ++batch) layer(rows());
  average_running_statistics(*layer, world());
  EXPECT_NEAR(layer->running_mean.item<double>(), 2 * (ranks() - 1) / 3.0, 1e-6);
  EXPECT_NEAR(layer->running_var.item<double>(), 2, 1e-6);
  EXPECT_EQ(layer->num_batches_tracked.item<int>(), ranks());
}

}  // namespace
}  // namespace lockstep::testing
