// Saving and resuming, against runs that were never interrupted.

#include <torch/csrc/jit/api/module.h>

#include <lockstep/weights.h>

#include "sharding/src/checkpoint/safetensors.h"
#include "tests/sharding/trainer.h"

namespace lockstep::testing {
namespace {

using Resume = InFolder;

TEST_F(Resume, FindsNothingInAFolderThatDoesNotExist) {
  Trainer trainer(world());
  EXPECT_FALSE(trainer.checkpoints(folder / "deep/down").resume().has_value());
  EXPECT_FALSE(fs::exists(folder));
  EXPECT_EQ(trainer.checkpoints(folder / "deep/down/").save({.step = 7}),
            folder / "deep/down/step-00000007");
}

TEST_F(Resume, OnOtherRanksShardedOrNotGivesTheWeightsOfOneProcess) {
  for (const Recipe& recipe : Recipe::all()) {
    const auto reference = train_alone(recipe, 10);
    // Each leg is taken by a new program, whose own weights and rate are wrong but for the first.
    const std::vector<std::pair<int, bool>> legs{{ranks(), true},
                                                 {std::max(ranks() - 1, 1), true},
                                                 {ranks(), false},
                                                 {(ranks() + 1) / 2, true},
                                                 {ranks(), true}};
    for (int leg = 0; leg < std::ssize(legs); ++leg) {
      on_first_ranks(legs[leg].first, [&](const Group& group) {
        Trainer trainer(group,
                        {.recipe = recipe, .is_sharded = legs[leg].second, .seed = 1U + leg});
        if (leg > 0) trainer.optimizer->param_groups()[1].options().set_lr(5);
        Checkpoints checkpoints = trainer.checkpoints(folder / recipe.name);
        EXPECT_EQ(trainer.resume(checkpoints), 2 * leg);
        trainer.save_at(checkpoints, {2 * leg + 2});
        if (trainer.step < 10) return;
        EXPECT_TRUE(same_state(trainer.model, *reference, 1e-10)) << recipe.name;
        EXPECT_EQ(trainer.parallel.loss_scale(), 4 << (10 / 3));
      });
    }
  }
}

TEST_F(Resume, OnTheSameRanksGoesOnBitForBitWithDropoutAndUnsynchronisedBuffers) {
  for (const bool is_sharded : {true, false}) {
    const TrainerOptions options{
        .is_sharded = is_sharded, .dropout = 0.3, .synchronizes_norm = false};
    Trainer whole(world(), options);
    world().seed_per_rank(5);
    Checkpoints saved = whole.checkpoints(folder / std::to_string(is_sharded));
    whole.save_at(saved, {4});
    whole.train_to(8);

    Trainer resumed(world(), options);
    Checkpoints found = resumed.checkpoints(folder / std::to_string(is_sharded));
    EXPECT_EQ(resumed.resume(found), 4);
    resumed.train_to(8);
    EXPECT_TRUE(same_state(resumed.model, whole.model, 0));
  }
}

TEST_F(Resume, KeepsTheMomentumAndRateOfThreeScalars) {
  const auto train = [&](const Group& group, double rate, int steps, double expected) {
    const std::vector leaves{parameter(0), parameter(0), parameter(0)};
    DataParallel parallel(leaves, group);
    ShardedOptimizer optimizer(parallel, leaves, optim::SGDOptions(rate).momentum(0.9));
    Checkpoints checkpoints(folder, leaves, group, {.optimizers = {&optimizer}});
    const std::optional<Progress> resumed = checkpoints.resume();
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      parallel.backward(leaves[0] + leaves[1] + leaves[2], 1);
      optimizer.step();
    }
    if (!resumed) checkpoints.save({.step = steps});
    for (const at::Tensor& leaf : leaves) EXPECT_NEAR(leaf.item<double>(), expected, 1e-12);
  };
  on_first_ranks(2, [&](const Group& group) { train(group, 0.1, 2, -0.29); });
  train(world(), 7, 1, -0.561);
}

TEST_F(Resume, KeepsMasterWeights) {
  // Three updates are less than the gap between two bfloat16 numbers, and four are all of it.
  for (const int count : {ranks(), std::max(ranks() - 1, 1), ranks(), ranks()}) {
    on_first_ranks(count, [&](const Group& group) {
      const at::Tensor w =
          at::ones({5}, at::device(device()).dtype(at::kBFloat16)).requires_grad_();
      DataParallel parallel({w}, group);
      ShardedOptimizer optimizer(parallel, {w}, optim::SGDOptions(1.0 / 1024));
      Checkpoints checkpoints(folder, {w}, group, {.optimizers = {&optimizer}});
      const std::int64_t step = checkpoints.resume().value_or(Progress{}).step + 1;
      group.rank() == 0 ? parallel.backward(w.sum(), 1) : parallel.idle();
      optimizer.step();
      checkpoints.save({.step = step});
      EXPECT_TRUE(same(w, at::full({5}, 1 - static_cast<double>(step) / 1024, at::kBFloat16)));
    });
  }
}

TEST_F(Resume, GivesBackThePositionAndTheUsersValues) {
  const std::string bytes("a\0\xff\n", 4);
  const at::Tensor counts = at::arange(6).view({2, 3}).t();
  Checkpoints checkpoints(folder, std::vector<at::Tensor>(), world());
  checkpoints.save({.step = 31,
                    .epoch = 2,
                    .batch = 5,
                    .values = {{"rank", rank()},
                               {"seen", INT64_MIN},
                               {"best/loss", -INFINITY},
                               {"note", bytes},
                               {"", ""},
                               {"counts", counts.to(device())},
                               {"mask", counts > 2}}});
  const Progress progress = checkpoints.resume().value();
  EXPECT_EQ(std::tuple(progress.step, progress.epoch, progress.batch), std::tuple(31, 2, 5));
  EXPECT_EQ(progress.values.size(), 7);
  EXPECT_EQ(std::get<std::int64_t>(progress.values.at("rank")), 0);
  EXPECT_EQ(std::get<std::int64_t>(progress.values.at("seen")), INT64_MIN);
  EXPECT_EQ(std::get<double>(progress.values.at("best/loss")), -INFINITY);
  EXPECT_EQ(std::get<std::string>(progress.values.at("note")), bytes);
  EXPECT_EQ(std::get<std::string>(progress.values.at("")), "");
  EXPECT_TRUE(same(std::get<at::Tensor>(progress.values.at("counts")), counts));
  EXPECT_TRUE(same(std::get<at::Tensor>(progress.values.at("mask")), counts > 2));
}

TEST_F(Resume, CanDoWithoutTheOptimizer) {
  Trainer trainer(world());
  Checkpoints checkpoints = trainer.checkpoints(folder);
  trainer.save_at(checkpoints, {2});
  const OddNet model(at::kCPU, /*seed=*/2);
  EXPECT_EQ(Checkpoints(folder, model, world()).resume().value().step, 2);
  EXPECT_TRUE(same_state(model, trainer.model, 0));
}

struct Twice : torch::nn::Module {
  explicit Twice(double value) {
    register_parameter("second", register_parameter("first", parameter(value)));
  }
  at::Tensor operator[](const std::string& name) const { return named_parameters()[name]; }
};

TEST_F(Resume, KeepsRecomputedTiedWeightsTied) {
  LOCKSTEP_NEEDS_RANKS(== 2);
  const Twice model(3);
  DataParallel parallel(model, world());
  ShardedOptimizer optimizer(parallel, model.parameters(), optim::SGDOptions(0.1).momentum(0.9));
  at::Tensor x = parameter(rank() + 1);
  for (const char* name : {"first", "second"}) {
    x = Recomputed::of([&model, name](const at::Tensor& input) { return input * model[name]; }, x);
  }
  parallel.backward(x, 1);
  optimizer.step();
  Checkpoints(folder, model, world(), {.optimizers = {&optimizer}}).save({.step = 1});

  const Twice loaded(0);
  Checkpoints(folder, loaded, world()).resume();
  EXPECT_NEAR(loaded["second"].item<double>(), 2.1, 1e-12);
  EXPECT_TRUE(loaded["first"].is_same(loaded["second"]));
}

TEST_F(Resume, TakesATorchScriptModule) {
  torch::jit::Module model("Model");
  model.register_parameter("weight", at::full({2}, 3.0), /*is_buffer=*/false);
  const fs::path saved = Checkpoints(folder, model, world()).save({});
  const at::Tensor weight = model.attr("weight").toTensor();
  weight.zero_();
  Checkpoints(folder, model, world()).resume();
  EXPECT_TRUE(same(weight, at::full({2}, 3.0)));
  weight.zero_();
  load_weights(saved / "model.safetensors", model, world());
  EXPECT_TRUE(same(weight, at::full({2}, 3.0)));
}

TEST_F(Resume, FollowsABufferThatTorchScriptReplaces) {
  torch::jit::Module model("Counter");
  model.register_buffer("calls", at::zeros({}));
  model.define("def forward(self):\n  self.calls = self.calls + 1\n");
  Checkpoints checkpoints(folder, model, world());
  model.forward({});
  checkpoints.save({});
  model.forward({});
  checkpoints.resume();
  EXPECT_EQ(model.attr("calls").toTensor().item<float>(), 1);
}

class LoadWeights : public InFolder {
 protected:
  /// The message, if it throws.
  std::string load(const std::vector<detail::NamedTensor>& tensors,
                   const LoadWeightsOptions& options = {}) {
    const fs::path file = folder / "weights.safetensors";
    once([&] {
      fs::create_directories(folder);
      fs::remove(file);
      detail::write_tensors(file, tensors);
    });
    return error_of([&] { load_weights(file, model, world(), options); });
  }

  const Twice model{0};
  const at::Tensor five = at::full({}, 5, at::kHalf);
};

TEST_F(LoadWeights, ConvertsTypesAndNeedsOneOfATiedTensorsNames) {
  EXPECT_EQ(load({{"second", five}}), "nothing was thrown");
  EXPECT_EQ(model["first"].item<double>(), 5);
  EXPECT_EQ(load({{"first", five + 1}, {"head.bias", five}}, {.ignore = {"head."}}),
            "nothing was thrown");
  EXPECT_EQ(model["second"].item<double>(), 6);
}

TEST_F(LoadWeights, NamesWhatDiffersAndChangesNothing) {
  EXPECT_THAT(load({}), HasSubstr("the model has 'first'"));
  EXPECT_THAT(load({{"first", five}, {"head.bias", five}}),
              HasSubstr("'head.bias', which the model lacks"));
  EXPECT_THAT(load({{"first", five.view({1})}}), HasSubstr("expected 'first' to be float64[]"));
  EXPECT_THAT(load({{"first", five}, {"second", five + 1}}),
              HasSubstr("'first' and 'second' are tied"));
  load({{"first", five}}, {.ignore = {""}});
  EXPECT_THAT(error_of([&] {
                load_weights(folder / (is_last() ? "absent" : "weights.safetensors"), model,
                             world());
              }),
              AllOf(HasSubstr(last_rank()), HasSubstr("absent': No such file")));
  EXPECT_EQ(model["first"].item<double>(), 0);
}

}  // namespace
}  // namespace lockstep::testing
