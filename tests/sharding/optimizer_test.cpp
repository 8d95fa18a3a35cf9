// The sharded optimizer against LibTorch's in one process.

#include <csignal>

#include <lockstep/stop_signal.h>

#include "tests/sharding/trainer.h"
#include "tests/support/gpu_counts.h"

namespace lockstep::testing {
namespace {

TEST(ShardedOptimizer, GivesTheWeightsOfOneProcessWithEachAlgorithm) {
  for (const Recipe& recipe : Recipe::all()) {
    Trainer trainer(world(), {.recipe = recipe});
    trainer.train_to(12);
    EXPECT_TRUE(same_state(trainer.model, *train_alone(recipe, 12), 1e-10)) << recipe.name;
    EXPECT_FALSE(same_state(trainer.model, OddNet(at::kCPU), 1e-3));
    trainer.parallel.verify_replicas();
  }
}

/// Large enough to be reduce-scattered, and no multiple of 2, 3 or 4.
constexpr std::int64_t kLarge = 70'001;

std::vector<at::Tensor> large_and_small(at::Device place) {
  at::manual_seed(1);
  std::vector leaves{at::randn({3}), at::randn({kLarge}), at::randn({301, 233}).t(),
                     at::randn({2})};
  for (at::Tensor& leaf : leaves) leaf = leaf.to(place, at::kDouble).requires_grad_();
  return leaves;
}

/// Which leaves a rank's pass uses changes from step to step, and so do the buckets.
at::Tensor loss_of(const std::vector<at::Tensor>& leaves, int step, int of_rank, int pass) {
  at::Tensor loss = leaves.back().square().sum();
  for (int i = 0; i + 1 < std::ssize(leaves); ++i) {
    if ((step + of_rank * pass + i) % 3 != 0)
      loss = loss + (leaves[i] * (of_rank + pass + 1)).sin().sum();
  }
  return loss;
}

TEST(ShardedOptimizer, AccumulatesClipsAndSharesAModelWithAStockOptimizer) {
  const std::vector leaves = large_and_small(device());
  const std::vector expected = large_and_small(at::kCPU);
  DataParallel parallel(leaves, world());
  ShardedOptimizer sharded(parallel, {leaves[0], leaves[1]}, optim::AdamOptions(0.01));
  optim::Adam stock({leaves[3]}, 0.01);
  optim::Adam plain({expected[0], expected[1], expected[3]}, 0.01);
  for (int step = 0; step < 6; ++step) {
    if (step == 2) {
      sharded.add_param_group(std::vector{leaves[2]});
      plain.add_param_group(std::vector{expected[2]});
    }
    // In step 4, the gradients add to those of the step before.
    for (optim::Optimizer* optimizer :
         std::initializer_list<optim::Optimizer*>{&sharded, &stock, &plain}) {
      if (step != 4) optimizer->zero_grad(/*set_to_none=*/step != 5);
    }
    parallel.accumulate(loss_of(leaves, step, rank(), 0), 1);
    parallel.backward(loss_of(leaves, step, rank(), 1), 3);
    for (int other = 0; other < ranks(); ++other) {
      ((loss_of(expected, step, other, 0) + 3 * loss_of(expected, step, other, 1)) / (4 * ranks()))
          .backward();
    }
    EXPECT_NEAR(parallel.clip_grad_norm(100).item<double>(),
                torch::nn::utils::clip_grad_norm_(expected, 100), 1e-9);
    sharded.step();
    stock.step();
    plain.step();
  }
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    EXPECT_TRUE(same(leaves[i], expected[i], 1e-9)) << i;
    EXPECT_TRUE(identical_on_all_ranks(leaves[i]));
  }
}

TEST(ShardedOptimizer, LeavesEachRankItsPartOfTheGradientWhileItLives) {
  const at::Tensor w = at::ones({kLarge}, device()).requires_grad_();
  DataParallel parallel({w}, world());
  {
    ShardedOptimizer optimizer(parallel, {w}, optim::SGDOptions(1));
    take_link_log();
    const std::int64_t waits = host_synchronisations();
    parallel.backward(w.sum() * ranks(), 1);
    parallel.clip_grad_norm(1e9);
    optimizer.step();
    if (on_mock_nccl()) {
      EXPECT_EQ(host_synchronisations(), waits);
      EXPECT_THAT(take_link_log(), ElementsAre(HasSubstr("reduce_scatter"), HasSubstr("all_reduce"),
                                               HasSubstr("all_gather")));
    }
    EXPECT_NEAR(w.grad().cpu().count_nonzero().item<double>(), 1.0 * kLarge / ranks(), ranks());
    const at::Tensor whole = w.grad().clone();
    world().all_reduce(whole);
    EXPECT_TRUE(same(whole, at::full({kLarge}, 1.0 * ranks()), 1e-6));
  }
  parallel.backward(w.sum() * ranks(), 1);
  EXPECT_TRUE(same(w.grad(), at::full({kLarge}, 1.0 * ranks()), 1e-6));
}

TEST(ShardedOptimizer, SharesAParameterThatTakesSeveralRounds) {
  const at::Tensor start = at::arange(1500 * 1501, at::kDouble).view({1500, 1501}).t();
  const at::Tensor w = start.to(device(), at::kDouble, false, /*copy=*/true).requires_grad_();
  DataParallel parallel({w}, world());
  ShardedOptimizer optimizer(parallel, {w}, optim::SGDOptions(0.25));
  optimizer.step([&] {
    parallel.backward(w.square().sum(), 1);
    return at::Tensor();
  });
  EXPECT_TRUE(at::allclose(w.detach().cpu(), start / 2, 1e-12));
}

TEST(ShardedOptimizer, AllRanksSkipAStepThatOverflowedInOnePart) {
  const at::Tensor w = at::zeros({kLarge}, device()).requires_grad_();
  DataParallel parallel({w}, world(), {.loss_scaling = LossScaling{.initial_scale = 8}});
  ShardedOptimizer optimizer(parallel, {w}, optim::SGDOptions(1));
  for (const bool overflows : {true, false}) {
    const at::Tensor factors = at::ones({kLarge});
    if (overflows && is_last()) factors[-1] = INFINITY;
    optimizer.zero_grad();
    EXPECT_EQ(parallel.backward((w * factors.to(device())).sum(), 1).overflowed, overflows);
    optimizer.step();
    EXPECT_TRUE(same(w, at::full({kLarge}, overflows ? 0.0 : -1.0), 1e-6));
  }
  EXPECT_EQ(parallel.loss_scale(), 4);
}

TEST(ShardedOptimizer, MasterWeightsKeepUpdatesThatBfloat16WouldLose) {
  const at::Tensor w = at::ones({5}, at::device(device()).dtype(at::kBFloat16)).requires_grad_();
  DataParallel parallel({w}, world());
  ShardedOptimizer optimizer(parallel, {w}, optim::SGDOptions(1.0 / 1024));
  const auto take_steps = [&](int count) {
    for (int step = 0; step < count; ++step) {
      optimizer.zero_grad();
      rank() == 0 ? parallel.backward(w.sum(), 1) : parallel.idle();
      optimizer.step();
    }
  };
  // Each update is a quarter of the gap between two bfloat16 numbers.
  take_steps(32);
  EXPECT_TRUE(same(w, at::full({5}, 1 - 32.0 / 1024, at::kBFloat16)));

  w.detach().copy_(at::full({5}, 0.75));
  take_steps(4);
  EXPECT_TRUE(same(w, at::full({5}, 0.75 - 4.0 / 1024, at::kBFloat16)))
      << "the user's edit was lost";
}

TEST(ShardedOptimizer, GivesLibTorchsWeightsForManyTensorsThatAreUsedIrregularly) {
  const auto make = [](at::Device place) {
    at::manual_seed(2);
    std::vector<at::Tensor> leaves(40);
    // On the CPU, some are packed and some updated in place, in several batches.
    for (int i = 0; i < 40; ++i)
      leaves[i] = at::randn({i % 4 == 0 ? 4001 * i : i}, at::kDouble).to(place).requires_grad_();
    return leaves;
  };
  const auto loss = [](const std::vector<at::Tensor>& leaves, int step) {
    std::vector<at::Tensor> used;
    for (int i = 0; i < std::ssize(leaves); ++i) {
      if ((step + 1) % (i % 3 + 1) == 0) used.push_back(leaves[i]);
    }
    return at::cat(used).pow(3).sum();
  };
  for (const Recipe& recipe :
       {Recipe::all().front(),
        Recipe::of<optim::SGD>(
            "SGD", optim::SGDOptions(0.01).momentum(0.5).dampening(0.3).weight_decay(0.1)),
        Recipe::of<optim::RMSprop>("RMSprop", optim::RMSpropOptions(0.01).weight_decay(0.1)),
        Recipe::of<optim::Adagrad>("Adagrad", optim::AdagradOptions(0.01).weight_decay(0.1))}) {
    const std::vector leaves = make(device());
    const std::vector expected = make(at::kCPU);
    DataParallel parallel(leaves, world());
    ShardedOptimizer sharded(parallel, leaves, *recipe.options);
    const auto plain = recipe.make_stock({optim::OptimizerParamGroup(expected)});
    for (int step = 0; step < 4; ++step) {
      sharded.zero_grad();
      plain->zero_grad();
      parallel.backward(loss(leaves, step), 1);
      loss(expected, step).backward();
      sharded.step();
      plain->step();
    }
    EXPECT_TRUE(same(at::cat(leaves), at::cat(expected), 1e-10)) << recipe.name;
  }
}

TEST(ShardedOptimizer, TakesAComplexNumberForTwoRealOnesAsPyTorchDoes) {
  for (const Recipe& recipe :
       {Recipe::of<optim::AdamW>("AdamW", optim::AdamWOptions(0.01)),
        Recipe::of<optim::Adam>("Adam", optim::AdamOptions(0.01).weight_decay(0.1))}) {
    at::manual_seed(3);
    const at::Tensor expected = at::randn({5, 2}, at::kDouble).requires_grad_();
    const at::Tensor w = at::view_as_complex(expected.detach()).clone().requires_grad_();
    DataParallel parallel({w}, world());
    ShardedOptimizer sharded(parallel, {w}, *recipe.options);
    const auto plain = recipe.make_stock({optim::OptimizerParamGroup({expected})});
    for (int step = 0; step < 3; ++step) {
      sharded.zero_grad();
      plain->zero_grad();
      parallel.backward(w.abs().square().sum(), 1);
      expected.square().sum().backward();
      sharded.step();
      plain->step();
    }
    EXPECT_TRUE(same(at::view_as_real(w), expected, 1e-12)) << recipe.name;
  }
}

TEST(ShardedOptimizer, StartsAfreshOnceItsStateIsCleared) {
  const at::Tensor w = at::zeros({5}, doubles()).requires_grad_();
  DataParallel parallel({w}, world());
  ShardedOptimizer optimizer(parallel, {w}, optim::SGDOptions(1).momentum(0.5));
  for (const double expected : {-1.0, -2.5, -3.5}) {
    optimizer.zero_grad();
    parallel.backward(w.sum(), 1);
    optimizer.step();
    EXPECT_TRUE(same(w, at::full_like(w, expected), 1e-12));
    if (expected == -2.5) optimizer.state().clear();
  }
}

TEST(ShardedOptimizer, AStepSpoilsAGraphThatSavedTheOldWeights) {
  const at::Tensor w = at::ones({3}, doubles()).requires_grad_();
  DataParallel parallel({w}, world());
  ShardedOptimizer optimizer(parallel, {w}, optim::AdamOptions());
  parallel.backward(w.sum(), 1);
  const at::Tensor stale = w.square().sum();
  optimizer.step();
  EXPECT_THAT(error_of<c10::Error>([&] { stale.backward(); }), HasSubstr("inplace operation"));
}

TEST(ShardedOptimizer, TakesUpAParameterThatIsUnfrozenLater) {
  const std::vector leaves{parameter(1), parameter(1).requires_grad_(false)};
  DataParallel parallel(leaves, world());
  ShardedOptimizer optimizer(parallel, leaves, optim::SGDOptions(1).momentum(0.5));
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    parallel.backward(leaves[0] + leaves[1], 1);
    optimizer.step();
    leaves[1].requires_grad_();
  }
  EXPECT_NEAR(leaves[0].item<double>(), -1.5, 1e-12);
  EXPECT_NEAR(leaves[1].item<double>(), 0, 1e-12);
}

TEST(ShardedOptimizer, RefusesEditedGradientsUnlessTheyAreWhole) {
  for (const bool whole : {false, true}) {
    const at::Tensor w = at::zeros({4}, doubles()).requires_grad_();
    DataParallel parallel({w}, world());
    ShardedOptimizer optimizer(parallel, {w}, optim::SGDOptions(1), {.whole_gradients = whole});
    parallel.backward(w.sum(), 1);
    torch::nn::utils::clip_grad_norm_({w}, 1);
    EXPECT_THAT(error_of([&] { optimizer.step(); }),
                HasSubstr(whole ? "nothing was thrown" : "Clip with DataParallel::clip_grad_norm"));
    EXPECT_TRUE(same(w, at::full({4}, whole ? -0.5 : 0, at::kDouble), 1e-6));

    optimizer.zero_grad();
    w.sum().backward();
    EXPECT_THAT(error_of([&] { parallel.backward(w.sum(), 1); }),
                HasSubstr(whole ? "nothing was thrown" : "'0' has a gradient from outside"));
    optimizer.zero_grad();
    parallel.backward(w.sum(), 1);
    optimizer.step();
    EXPECT_TRUE(same(w, at::full({4}, whole ? -1.5 : -1, at::kDouble), 1e-6));
  }
}

TEST(ShardedOptimizer, RefusesWhatItCannotShard) {
  const at::Tensor w = parameter(1);
  std::optional<DataParallel> parallel(DataParallel({w}, world()));
  EXPECT_THAT(error_of([&] { ShardedOptimizer(*parallel, {w}, optim::LBFGSOptions()); }),
              AllOf(HasSubstr("LBFGSOptions"), HasSubstr("each element on its own")));
  EXPECT_THAT(
      error_of([&] { ShardedOptimizer(*parallel, {w}, optim::AdamOptions(is_last() ? -1 : 1)); }),
      AllOf(HasSubstr(last_rank()), HasSubstr("Invalid learning rate")));
  EXPECT_THAT(error_of([&] {
                ShardedOptimizer(*parallel, {is_last() ? parameter(1) : w}, optim::AdamOptions());
              }),
              AllOf(HasSubstr(last_rank()), HasSubstr("got another tensor")));

  ShardedOptimizer optimizer(*parallel, {w}, optim::AdamOptions());
  torch::serialize::OutputArchive archive;
  EXPECT_THAT(error_of([&] { optimizer.save(archive); }), HasSubstr("Use lockstep::Checkpoints"));
  parallel.reset();
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("its DataParallel is gone"));
}

TEST(ShardedOptimizer, RanksThatDifferInRateOrGradientsAllStop) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, world());
  ShardedOptimizer optimizer(parallel, {w}, optim::SGDOptions(1));
  parallel.backward(w * 2, 1);
  optimizer.param_groups()[0].options().set_lr(is_last() ? 0.5 : 1);
  EXPECT_THAT(error_of([&] { optimizer.step(); }),
              AllOf(HasSubstr(last_rank()), HasSubstr("lr=0.5")));
  optimizer.param_groups()[0].options().set_lr(1);
  if (is_last()) optimizer.zero_grad();
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("found 0 gradients in group 0"));
  EXPECT_EQ(w.item<double>(), 1);
}

TEST(StopSignal, TellsAllRanksInTheSameCall) {
  {
    const StopSignal stop(world());
    for (int step = 0; step < 5; ++step) {
      if (step == 3 && is_last()) raise(SIGTERM);
      EXPECT_EQ(stop.requested(), step >= 3);
    }
    EXPECT_FALSE(StopSignal(world()).requested());
  }
  struct sigaction now{};
  sigaction(SIGTERM, nullptr, &now);
  EXPECT_EQ(now.sa_handler, SIG_DFL);
}

}  // namespace
}  // namespace lockstep::testing
