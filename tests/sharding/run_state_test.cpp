// A resumed run is the uninterrupted run: what changes during it is restored, or named.

#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <lockstep/classification.h>
#include <lockstep/summary.h>
#include <lockstep/top_samples.h>

#include "sharding/src/checkpoint/safetensors.h"
#include "tests/sharding/trainer.h"
#include "tests/support/traced.h"

namespace lockstep::testing {
namespace {

using RunState = InFolder;

std::unique_ptr<optim::Optimizer> make_sgd(DataParallel& parallel,
                                           const std::vector<at::Tensor>& leaves, bool is_sharded) {
  if (is_sharded) return std::make_unique<ShardedOptimizer>(parallel, leaves, optim::SGDOptions(1));
  return std::make_unique<optim::SGD>(leaves, 1);
}

TEST_F(RunState, WhatWasUnfrozenOrAddedBeforeTheSave) {
  for (const bool is_sharded : {false, true}) {
    for (const bool adds_group : {false, true}) {
      const fs::path run = folder / c10::str(is_sharded, adds_group);
      at::Tensor late;
      for (const int last : {2, 3, 4}) {
        const at::Tensor early = parameter(0);
        late = parameter(0).requires_grad_(false);
        DataParallel parallel({early, late}, world());
        const auto optimizer = make_sgd(
            parallel, adds_group ? std::vector{early} : std::vector{early, late}, is_sharded);
        Checkpoints checkpoints(run, {early, late}, world(), {.optimizers = {optimizer.get()}});
        for (auto step = checkpoints.resume().value_or(Progress{}).step; step < last; ++step) {
          if (step == 1) late.requires_grad_();
          if (step == 1 && adds_group) optimizer->add_param_group(std::vector{late});
          optimizer->zero_grad();
          parallel.backward(early + late, 1);
          optimizer->step();
        }
        checkpoints.save({.step = last});
      }
      EXPECT_NEAR(late.item<double>(), -3, 1e-12);
    }
  }
}

TEST_F(RunState, WhatTheNextProgramFreezesStaysFrozenWithAWarning) {
  const at::Tensor w = parameter(1);
  optim::SGD optimizer({w}, 1);
  Checkpoints(folder, {w}, world(), {.optimizers = {&optimizer}}).save({});
  w.requires_grad_(false);
  expect_notice([&] { Checkpoints(folder, {w}, world(), {.optimizers = {&optimizer}}).resume(); },
                "whether '0' is frozen");
  EXPECT_FALSE(w.requires_grad());
}

TEST_F(RunState, APlateauScheduler) {
  double rate = 0;
  for (const int last : {3, 6, 9}) {
    const at::Tensor w = parameter(1);
    optim::SGD optimizer({w}, 1);
    optim::ReduceLROnPlateauScheduler plateau(optimizer, optim::ReduceLROnPlateauScheduler::min,
                                              /*factor=*/0.5, /*patience=*/2);
    Checkpoints checkpoints(folder, {w}, world(),
                            {.optimizers = {&optimizer}, .objects = {{"plateau", &plateau}}});
    for (auto epoch = checkpoints.resume().value_or(Progress{}).step; epoch < last; ++epoch)
      plateau.step(1);
    checkpoints.save({.step = last});
    rate = optimizer.param_groups()[0].options().get_lr();
  }
  EXPECT_EQ(rate, 0.25);
}

TEST_F(RunState, MetricsGoOnOnAnyNumberOfRanks) {
  at::manual_seed(1);
  const at::Tensor logits = at::randn({30, 3}, at::kDouble).to(device());
  const at::Tensor labels = at::randint(3, {30}, at::kLong);
  Classification whole({.num_classes = 3});
  whole.update(logits, labels);
  int leg = 0;
  for (const int count : {ranks(), 1, ranks()}) {
    on_first_ranks(count, [&](const Group& group) {
      Classification scores({.num_classes = 3});
      Summary first_logits;
      TopSamples top({.k = 4});
      Checkpoints checkpoints(folder, std::vector<at::Tensor>(), group,
                              {.objects = {{"a", &scores}, {"b", &first_logits}, {"c", &top}}});
      checkpoints.resume();
      const at::Tensor rows = at::arange(10 * leg + group.rank(), 10 * leg + 10, group.size());
      const at::Tensor own = logits.index_select(0, rows.to(device()));
      scores.update(own, labels.index_select(0, rows));
      first_logits.update(own.select(1, 0));
      top.update(rows, own.select(1, 0));
      checkpoints.save({.step = leg});
      if (leg < 2) return;
      EXPECT_EQ(scores.compute(group).json(), whole.compute().json());
      EXPECT_EQ(first_logits.compute(group).max, logits.select(1, 0).max().item<double>());
      EXPECT_TRUE(
          same(at::tensor(top.compute(group).ids), std::get<1>(logits.select(1, 0).topk(4))));
    });
    ++leg;
  }
}

TEST_F(RunState, AMetricsBadValuesAndOptionsAreRemembered) {
  const at::Tensor w = parameter(1);
  Classification spoiled({.num_classes = 2});
  if (is_last()) spoiled.update(at::ones({1}, at::kLong), at::full({1}, 7, at::kLong));
  Checkpoints(folder, {w}, world(), {.objects = {{"scores", &spoiled}}}).save({});
  w.detach().fill_(2);

  Classification other({.num_classes = 3});
  EXPECT_THAT(error_of([&] {
                Checkpoints(folder, {w}, world(), {.objects = {{"scores", &other}}}).resume();
              }),
              AllOf(HasSubstr("'scores'"), HasSubstr("options that it was saved with")));
  EXPECT_EQ(w.item<double>(), 2);
  Classification resumed({.num_classes = 2});
  Checkpoints(folder, {w}, world(), {.objects = {{"scores", &resumed}}}).resume();
  EXPECT_THAT(error_of([&] { std::ignore = resumed.compute(world()); }), HasSubstr("got 7"));
}

struct Cursor {
  [[nodiscard]] StateDict state_dict() const { return {{"position", position}}; }
  void load_state_dict(const StateDict& state) {
    if (refuses && position != std::get<std::int64_t>(state.at("position")))
      throw std::runtime_error("cannot seek");
    position = std::get<std::int64_t>(state.at("position"));
  }

  std::int64_t position = 0;
  bool refuses = false;
};

TEST_F(RunState, TheUsersObjectsComeBackToTheirOwnRanks) {
  Cursor own{10 + rank()};
  Cursor shared{7};
  const auto checkpoints = [&](const Group& group, std::map<std::string, Stateful> objects) {
    return Checkpoints(folder, std::vector<at::Tensor>(), group, {.objects = std::move(objects)});
  };
  checkpoints(world(), {{"own", &own}, {"shared", &shared}}).save({});
  own = {};
  shared = {.refuses = is_last()};
  Checkpoints both = checkpoints(world(), {{"own", &own}, {"shared", &shared}});
  EXPECT_THAT(error_of([&] { both.resume(); }), HasSubstr("the object 'shared', cannot seek"));
  EXPECT_EQ(std::pair(own.position, shared.position), std::pair(0L, 0L));
  shared.refuses = false;
  both.resume();
  EXPECT_EQ(std::pair(own.position, shared.position), std::pair(10L + rank(), 7L));

  expect_notice([&] { checkpoints(world(), {{"own", &own}}).resume(); },
                "'shared', which `objects`");
  expect_notice([&] { checkpoints(world(), {{"new", &shared}}).resume(); }, "no state for 'new'");
  if (ranks() == 1) return;
  on_first_ranks(1, [&](const Group& group) {
    EXPECT_THAT(error_of([&] { checkpoints(group, {{"own", &own}}).resume(); }),
                HasSubstr("each saved a state of their own for 'own', got 1"));
    expect_notice([&] { checkpoints(group, {{"shared", &shared}}).resume(); },
                  "'own', which `objects`");
  });
}

TEST_F(RunState, NewRanksDrawAsTheSavedRanksDid) {
  LOCKSTEP_NEEDS_RANKS(> 2);
  for (const bool shares_stream : {false, true}) {
    const fs::path run = folder / std::to_string(shares_stream);
    on_first_ranks(2, [&](const Group& group) {
      at::manual_seed(shares_stream ? 1 : 1 + rank());
      std::ignore = at::rand({3});
      Checkpoints(run, std::vector<at::Tensor>(), group).save({});
    });
    at::manual_seed(1);
    const auto unresumed = at::rand({}, at::kDouble).item<double>();
    at::manual_seed(1);
    Checkpoints(run, std::vector<at::Tensor>(), world()).resume();
    const std::vector draws = world().all_gather(at::rand({}, at::kDouble).item<double>());
    EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), shares_stream ? 1 : ranks());
    EXPECT_EQ(std::ranges::count(draws, unresumed), 0);
  }
}

TEST_F(RunState, ATorchScriptModelGoesOnBitForBit) {
  const auto train = [&](const fs::path& run, std::int64_t last) {
    torch::jit::Module model = make_script(device(), "True", "False");
    const std::vector leaves{model.attr("first").toTensor(), model.attr("last").toTensor()};
    DataParallel parallel(model, world(), {.buffers = Buffers::local});
    optim::SGD optimizer(leaves, 0.1);
    Checkpoints checkpoints(run, model, world(), {.optimizers = {&optimizer}});
    for (auto step = checkpoints.resume().value_or(Progress{}).step; step < last; ++step) {
      optimizer.zero_grad();
      parallel.backward(run_script(model, at::arange(9) + step + rank()).sin().mean(), 9);
      optimizer.step();
    }
    checkpoints.save({.step = last});
    return leaves[0];
  };
  train(folder / "interrupted", 5);
  EXPECT_TRUE(same(train(folder / "interrupted", 10), train(folder / "whole", 10)));
}

struct Adapted : torch::nn::Module {
  at::Tensor base = register_parameter("base", at::arange(100'000, doubles()), false);
  at::Tensor stage = register_parameter("stage", parameter(0), false);
  at::Tensor adapter = register_parameter("adapter", parameter(0));
  at::Tensor table = register_buffer("table", at::ones({1000}, doubles()));
  at::Tensor calls = register_buffer("calls", at::zeros({}, doubles()));
};

TEST_F(RunState, TrainableOnlyLeavesOutWhatNeverChanged) {
  for (const int step : {1, 2, 3}) {
    Adapted model;
    Checkpoints checkpoints(folder, model, world(), {.trainable_only = true});
    checkpoints.resume();
    EXPECT_EQ(model.adapter.item<double>(), step - 1);
    EXPECT_EQ(model.stage.item<double>() + model.calls.item<double>(), step > 1 ? 12 : 0);
    model.adapter.detach().add_(1);
    // As if it had been trained for a while, and frozen again.
    model.stage.fill_(5);
    model.calls.fill_(7);
    const detail::TensorFile file(checkpoints.save({.step = step}) / "model.safetensors");
    EXPECT_THAT(file.entries(), ElementsAre(::testing::Key("adapter"), ::testing::Key("calls"),
                                            ::testing::Key("stage")));
  }
  Adapted other;
  other.table[3] = 2;
  expect_notice([&] { Checkpoints(folder, other, world()).resume(); }, "the buffer 'table'");
  if (is_last()) other.base[5] = 0;
  EXPECT_THAT(error_of([&] { Checkpoints(folder, other, world()).resume(); }),
              AllOf(HasSubstr(last_rank()), HasSubstr("got others in 'base'")));
}

TEST_F(RunState, AListInAnotherOrderIsRefused) {
  const at::Tensor a = parameter(1);
  const at::Tensor b = parameter(2);
  Checkpoints checkpoints(folder, {a, b}, world());
  a.detach().add_(10);
  checkpoints.save({});
  EXPECT_THAT(
      error_of([&] { Checkpoints(folder, {parameter(2), parameter(1)}, world()).resume(); }),
      HasSubstr("at position 0 the one that began at 1"));
  const std::vector fresh{parameter(2), parameter(3)};
  Checkpoints(folder, fresh, world()).resume();
  EXPECT_EQ(fresh[0].item<double>(), 11);
}

TEST_F(RunState, AStaleCopyOnOneRankIsRefused) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  Checkpoints(folder / "5", {parameter(5)}, world()).save({});
  Checkpoints(folder / "6", {parameter(6)}, world()).save({});
  const at::Tensor w = parameter(0);
  EXPECT_THAT(
      error_of([&] { Checkpoints(folder / (is_last() ? "5" : "6"), {w}, world()).resume(); }),
      AllOf(HasSubstr(last_rank()), HasSubstr("stale copy")));
  EXPECT_EQ(w.item<double>(), 0);
}

TEST_F(RunState, DriftIsRefusedByTheNextSave) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  for (const bool checks : {true, false}) {
    const at::Tensor w = parameter(1);
    const DataParallel parallel({w}, world(), {.check_replicas = checks});
    w.detach().add_(is_last() ? 1e-15 : 0);
    stderr_of([&] {
      EXPECT_THAT(
          error_of([&] { Checkpoints(folder, {w}, world()).save({}); }),
          HasSubstr(checks ? "parameter '0'. The replicas have drifted" : "nothing was thrown"));
    });
    EXPECT_EQ(world().any(fs::exists(folder)), !checks);
  }
}

TEST_F(RunState, SizeDoesNotGrowWithTheRanks) {
  const auto bytes_on = [&](int count) {
    on_first_ranks(count, [&](const Group& group) {
      std::vector<at::Tensor> leaves(500);
      for (at::Tensor& leaf : leaves) leaf = at::ones({32}, device()).requires_grad_();
      DataParallel parallel(leaves, group);
      ShardedOptimizer optimizer(parallel, leaves, optim::AdamWOptions());
      parallel.backward(at::cat(leaves).sum(), 1);
      optimizer.step();
      Checkpoints(folder / std::to_string(count), leaves, group, {.optimizers = {&optimizer}})
          .save({});
    });
    std::uintmax_t bytes = 0;
    for (const auto& entry : fs::recursive_directory_iterator(folder / std::to_string(count)))
      bytes += entry.is_regular_file() ? entry.file_size() : 0;
    return bytes;
  };
  // A rank has its generators' states, and a header.
  const std::uintmax_t alone = bytes_on(1);
  if (ranks() > 1) {
    EXPECT_LT(bytes_on(ranks()), alone + 6000 * (ranks() - 1));
  }
}

}  // namespace
}  // namespace lockstep::testing
