// The evaluation loop, MC dropout, and the ranking of samples.

#include <thread>

#include <fmt/format.h>
#include <rapidcheck/gtest.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>

#include <lockstep/evaluate.h>
#include <lockstep/mc_dropout.h>
#include <lockstep/top_samples.h>

#include "tests/metrics/support.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

void run_out_of_memory(int kind) {
  if (kind == 0) throw std::bad_alloc();
  if (kind == 1) TORCH_CHECK_WITH(OutOfMemoryError, false, "tried to allocate 23.6 GB");
  TORCH_CHECK(kind != 2, "GET was unable to find an engine to execute this computation");
  TORCH_CHECK(kind != 3, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED");
  at::empty({std::int64_t{1} << 60}, at::kByte);
}

RC_GTEST_PROP(Evaluate, ConsumesEachRowOnceEvenWhenMemoryRunsOut, ()) {
  const std::int64_t samples = draw(0, 60);
  const std::int64_t limit = draw(1, 20);
  const std::int64_t fits = draw(1, 20) + rank();
  const int kind = draw(0, 3);
  const at::Tensor seen = at::zeros({samples}, at::kLong);
  bool within_limits = true;
  const LoopResult report = evaluate(
      nullptr, samples, world(), {.max_rows = limit, .show_progress = false},
      [&](const at::Tensor& rows) {
        within_limits = within_limits && rows.numel() >= 1 && rows.numel() <= limit;
        if (rows.numel() > fits) run_out_of_memory(kind);
        return std::make_unique<at::Tensor>(rows + 1);
      },
      [&](const at::Tensor& rows, std::unique_ptr<at::Tensor> output) {
        seen.index_add_(0, rows, *output);
      });
  world().all_reduce(seen);
  LOCKSTEP_PROPERTY(same(seen, at::arange(1, samples + 1)));
  LOCKSTEP_PROPERTY(
      ::testing::AssertionResult(within_limits && report.largest_forward_rows <= fits));
}

TEST(Evaluate, TakesSamplesFromASlowRank) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  for (const bool balance : {true, false}) {
    const at::Tensor seen = at::zeros({40 * ranks()}, at::kLong);
    const auto forward = [](const at::Tensor& rows) {
      if (is_last()) std::this_thread::sleep_for(std::chrono::milliseconds(40));
      return at::ones_like(rows);
    };
    evaluate(
        nullptr, seen.numel(), world(), {.max_rows = 1, .show_progress = false, .balance = balance},
        forward,
        [&](const at::Tensor& rows, const at::Tensor& ones) { seen.index_add_(0, rows, ones); });
    if (is_last()) {
      EXPECT_EQ(seen.sum().item<int>() < 40, balance);
    }
    world().all_reduce(seen);
    EXPECT_TRUE(same(seen, at::ones_like(seen)));
  }
}

TEST(Evaluate, SaysSoOnAllRanksWhenOneRowDoesNotFit) {
  const auto forward = [](const at::Tensor& rows) {
    if (is_last()) run_out_of_memory(4);
    return rows;
  };
  EXPECT_THAT(error_of([&] { evaluate(nullptr, 40, world(), {}, forward, [](auto&&...) {}); }),
              AllOf(HasSubstr(last_rank()), HasSubstr("does not fit in memory even on its own")));
}

TEST(Evaluate, NeverRetriesConsume) {
  int calls = 0;
  const auto consume = [&](auto&&...) { ++calls, run_out_of_memory(0); };
  EXPECT_THAT(error_of([&] {
                evaluate(
                    nullptr, 40, world(), {}, [](const at::Tensor& rows) { return rows; }, consume);
              }),
              HasSubstr("bad_alloc"));
  EXPECT_EQ(calls, 1);
}

TEST(Evaluate, SetsTheModesAndRestoresEachEvenAfterAnError) {
  nn::Sequential model(nn::Dropout(0.5), nn::BatchNorm1d(1));
  model[1]->eval();
  torch::jit::Module script("Script");
  script.register_attribute("training", c10::BoolType::get(), true);
  const auto forward = [&](const at::Tensor& /*rows*/) -> int {
    throw std::runtime_error(fmt::format("{} {} {}", model[0]->is_training(), script.is_training(),
                                         at::GradMode::is_enabled()));
  };
  EXPECT_THAT(error_of([&] { evaluate(*model, 4, world(), {}, forward, [](auto&&...) {}); }),
              HasSubstr("false true false"));
  EXPECT_THAT(error_of([&] { evaluate(script, 4, world(), {}, forward, [](auto&&...) {}); }),
              HasSubstr("true false false"));
  EXPECT_TRUE(model[0]->is_training() && script.is_training());
  EXPECT_FALSE(model[1]->is_training());
}

RC_GTEST_PROP(McDropout, FoldsToBaalsScoresWithinTheRowLimit, ()) {
  at::manual_seed(draw(0, 1000));
  const std::int64_t samples = draw(1, 9);
  const McDropoutOptions options{.draws = draw(1, 8),
                                 .max_rows = draw(1, 24),
                                 .probabilities = draw(0, 1) == 1,
                                 .show_progress = false};
  // A logit of -infinity gives a probability of exactly 0.
  const at::Tensor logits = at::randn({samples, options.draws, 4}, at::kDouble).mul(3);
  logits.select(2, 3).masked_fill_(logits.select(2, 3) < 0,
                                   -std::numeric_limits<double>::infinity());
  const at::Tensor p = logits.softmax(2);
  const at::Tensor mean = p.mean(1);
  const at::Tensor sorted = std::get<0>(mean.sort(1));
  const at::Tensor entropy = at::special_entr(mean).sum(1);
  const at::Tensor expected = at::column_stack({mean, p.var(1, /*unbiased=*/false), entropy,
                                                entropy - at::special_entr(p).sum(2).mean(1),
                                                sorted.select(1, -1) - sorted.select(1, -2)});

  std::vector<std::int64_t> drawn(samples);
  std::int64_t largest = 0;
  const at::Tensor actual = at::zeros_like(expected);
  const LoopResult report = mc_dropout(
      nullptr, samples, world(), options,
      [&](const at::Tensor& rows) {
        largest = std::max(largest, rows.numel());
        std::vector<at::Tensor> outputs;
        for (const at::Tensor& row : rows.unbind()) {
          const auto sample = row.item<std::int64_t>();
          outputs.push_back((options.probabilities ? p : logits)[sample][drawn[sample]++]);
        }
        return at::stack(outputs).to(device());
      },
      [&](const at::Tensor& rows, const Uncertainty& u) {
        actual.index_add_(0, rows,
                          at::column_stack({u.mean.cpu(), u.variance.cpu(), u.entropy.cpu(),
                                            u.bald.cpu(), u.margin.cpu()}));
      });
  world().all_reduce(actual);
  LOCKSTEP_PROPERTY(same(actual, expected, 1e-12));
  LOCKSTEP_PROPERTY(::testing::AssertionResult(largest <= options.max_rows &&
                                               report.largest_forward_rows == largest));
}

TEST(McDropout, IsOnOnlyWithinTheRunAndLeavesBatchNormFrozen) {
  nn::BatchNorm1d norm(nn::BatchNormOptions(1).eps(1e-12));
  nn::Sequential model(norm, nn::Dropout(0.5));
  model->eval();
  std::vector<at::Tensor> draws;
  const auto forward = [&](const at::Tensor& rows) {
    EXPECT_LE(rows.numel(), 4);
    return draws.emplace_back(model->forward(at::ones({rows.numel(), 1}))).expand({-1, 2});
  };
  mc_dropout(*model, 3, world().split_every(1), {.draws = 5, .max_rows = 4, .show_progress = false},
             forward, [](auto&&...) {});
  const at::Tensor all = at::cat(draws).view(-1);
  EXPECT_EQ(all.numel(), 3 * 5);
  EXPECT_TRUE(same(std::get<0>(at::_unique(all)), at::tensor({0.0F, 2.0F})));
  EXPECT_EQ(norm->num_batches_tracked.item<int>(), 0);
  EXPECT_EQ(model->forward(at::ones({1, 1})).item<float>(), 1);
}

TEST(McDropout, StacksDrawsAndStacksFewerWhenMemoryRunsOut) {
  std::vector<std::int64_t> passes;
  const auto forward = [&](const at::Tensor& rows) {
    if (passes.emplace_back(rows.numel()) > 20) run_out_of_memory(1);
    return at::zeros({rows.numel(), 2});
  };
  const LoopResult report =
      mc_dropout(nullptr, ranks(), world(), {.show_progress = false}, forward, [](auto&&...) {});
  EXPECT_THAT(passes, ElementsAre(30, 15, 15));
  EXPECT_EQ(report.retries, 1);
}

TEST(McDropout, RanksDrawDistinctRepeatableStreamsAndLeaveTheProgramsAlone) {
  const auto noise = [](std::uint64_t seed) {
    at::Tensor drawn;
    const auto forward = [&](const at::Tensor& /*rows*/) { return drawn = at::rand({1, 8}); };
    mc_dropout(nullptr, ranks(), world(), {.draws = 1, .seed = seed, .show_progress = false},
               forward, [](auto&&...) {});
    return drawn;
  };
  at::manual_seed(3);
  const at::Tensor own = noise(1);
  const at::Tensor next = at::rand({4});
  at::manual_seed(3);
  EXPECT_TRUE(same(next, at::rand({4})));
  EXPECT_TRUE(same(noise(1), own));
  EXPECT_FALSE(noise(2).equal(own));
  const at::Tensor all = world().all_gather(own);
  for (int other = 0; other < rank(); ++other) EXPECT_FALSE(all[other].equal(own));
}

RC_GTEST_PROP(TopSamples, AreThoseOfAFullSort, (bool smallest)) {
  at::manual_seed(draw(0, 1000));
  const std::int64_t samples = draw(0, 9) == 9 ? 20'000 : draw(0, 30);
  const std::int64_t k = draw(1, 12);
  const at::Tensor scores = at::randint(samples / 3 + 1, {samples}, at::kDouble);
  TopSamples top({.k = k, .smallest = smallest});
  for (const at::Tensor& ids :
       at::randperm(samples).tensor_split(ranks())[rank()].tensor_split(7)) {
    top.update(ids, scores.index_select(0, ids).to(device()));
  }
  const RankedSamples ranked = top.compute(world());
  const auto [sorted, order] = scores.sort(/*stable=*/true, 0, /*descending=*/!smallest);
  LOCKSTEP_PROPERTY(same(at::tensor(ranked.ids, at::kLong), order.slice(0, 0, k)));
  LOCKSTEP_PROPERTY(same(at::tensor(ranked.scores, at::kDouble), sorted.slice(0, 0, k)));
}

TEST(TopSamples, ANanScoreIsAnErrorOnAllRanks) {
  TopSamples top({.k = 1, .smallest = true});
  const at::Tensor scores = at::ones({300});
  scores[7] = NAN;
  if (is_last()) top.update(at::arange(300), scores.to(device()));
  EXPECT_THAT(error_of([&] { std::ignore = top.compute(world()); }),
              HasSubstr("got NaN for sample 7"));
}

}  // namespace
}  // namespace lockstep::testing
