#include <map>
#include <thread>

#include <ATen/ATen.h>
#include <rapidcheck/gtest.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>

#include <lockstep/data_loader.h>
#include <lockstep/data_parallel.h>
#include <lockstep/sampler.h>

#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

/// A group of this rank alone, which stands for a job of one process.
Group alone() {
  return world().split_every(1);
}

/// The global batches of an epoch, put together from all ranks' shares.
std::vector<at::Tensor> global_batches(const Group& group, const Sampler::Epoch& epoch) {
  std::vector<at::Tensor> batches;
  for (const at::Tensor& rows : epoch) batches.push_back(at::cat(group.all_gather_ragged(rows)));
  return batches;
}

at::Tensor joined(std::vector<at::Tensor> batches) {
  batches.push_back(at::empty({0}, at::kLong));
  return at::cat(batches);
}

RC_GTEST_PROP(Sampler, SplitsTheSameBatchesAsEvenlyAsSharesAndLimitsAllow, ()) {
  const std::int64_t samples = draw(0, 300);
  SamplerOptions options{.global_batch_size = draw(1, 200), .shuffle = true};
  const at::Tensor expected =
      joined(global_batches(alone(), Sampler(samples, alone(), options).epoch(1)));
  for (int each = 0; each < ranks(); ++each) {
    options.shares.push_back(draw(1, 30) / 7.0);
    options.max_rows_per_rank.push_back(each == 0 ? 200 : draw(1, 100));
  }
  const Sampler sampler(samples, world(), options);
  LOCKSTEP_PROPERTY(same(joined(global_batches(world(), sampler.epoch(1))), expected));

  // No rank with room could do another's last row sooner. Each gets one, if there are enough.
  const std::vector rows = sampler.rows_per_rank();
  bool is_best = samples == 0 || sampler.epoch(1)[0].numel() == rows[rank()];
  for (int one = 0; one < ranks(); ++one) {
    is_best = is_best && rows[one] <= options.max_rows_per_rank[one];
    for (int other = 0; other < ranks(); ++other) {
      if (rows[one] <= 1 || rows[other] == options.max_rows_per_rank[other]) continue;
      is_best = is_best && static_cast<double>(rows[one]) / options.shares[one] <=
                               static_cast<double>(rows[other] + 1) / options.shares[other];
    }
  }
  LOCKSTEP_PROPERTY(::testing::AssertionResult(is_best));
}

TEST(Sampler, RefusesSharesAndLimitsThatCannotWork) {
  const auto error_for = [](SamplerOptions options) {
    options.global_batch_size = 20;
    return error_of([&] { Sampler(100, world(), options); });
  };
  EXPECT_THAT(error_for({.shares = std::vector(ranks() + 1, 1.0)}), HasSubstr("as shares, got [1"));
  for (const double bad : {0.0, -1.0, std::nan("")})
    EXPECT_THAT(error_for({.shares = std::vector(ranks(), bad)}), HasSubstr("a positive number"));
  EXPECT_THAT(error_for({.max_rows_per_rank = std::vector<std::int64_t>(ranks(), 2)}),
              HasSubstr("room for a batch of 20"));
  if (ranks() == 1) return;
  EXPECT_THAT(error_for({.shares = std::vector(ranks(), rank() + 1.0)}), HasSubstr("the shares"));
}

TEST(Sampler, BalancesByMeasuredSpeedAndTrainsAsOneProcess) {
  LOCKSTEP_NEEDS_RANKS(== 2);
  constexpr std::int64_t kSamples = 20 * 32 + 5;
  const SamplerOptions options{.global_batch_size = 20, .shuffle = true};
  const at::Tensor targets = at::arange(kSamples, at::kDouble).sin();
  const auto train = [&](const Group& group) {
    const Sampler sampler(kSamples, group, options);
    const at::Tensor weight =
        at::ones({}, at::dtype(at::kDouble).device(device())).requires_grad_();
    DataParallel parallel({weight}, group);
    const Sampler::Epoch batches = sampler.epoch(0);
    for (std::int64_t step = 0; step < batches.size(); ++step) {
      // Rank 0 fetches ahead, as a loader does.
      std::ignore = batches[std::min(step + (rank() == 0 ? 3 : 0), batches.size() - 1)];
      const at::Tensor rows = batches[step];
      if (group.size() > 1)
        std::this_thread::sleep_for(
            std::chrono::milliseconds(rows.numel() * (rank() == 1 ? 5 : 0)));
      parallel.backward((weight - targets.index({rows}).to(device())).square().mean(),
                        static_cast<double>(rows.numel()));
      weight.detach().sub_(std::exchange(weight.mutable_grad(), {}), 0.01);
      sampler.balance();
    }
    return std::pair(weight.detach(), batches[31].numel());
  };
  const auto [weight, last_rows] = train(world());
  EXPECT_TRUE(same(weight, train(alone()).first, 1e-12));
  EXPECT_EQ(last_rows < 10, rank() == 1) << last_rows;
}

TEST(Sampler, DrawsInProportionToTheWeights) {
  constexpr std::int64_t kSamples = 20'000;
  const SamplerOptions options{
      .global_batch_size = 999, .seed = 4, .weights = at::arange(kSamples) % 4};
  const Sampler sampler(kSamples, world(), options);
  const at::Tensor rows = joined(global_batches(world(), sampler.epoch(1)));
  EXPECT_TRUE(
      rows.equal(joined(global_batches(alone(), Sampler(kSamples, alone(), options).epoch(1)))));
  EXPECT_FALSE(rows.equal(joined(global_batches(world(), sampler.epoch(2)))));
  const at::Tensor shares = (rows % 4).bincount().div(kSamples);
  EXPECT_EQ(shares[0].item<double>(), 0);
  EXPECT_TRUE(shares.allclose(at::arange(4).div(6), 0, 0.015)) << shares;
}

RC_GTEST_PROP(Sampler, GroupsByLengthWithinRunsOfBatches, (bool shuffle, std::uint64_t seed)) {
  const std::int64_t samples = draw(1, 400);
  SamplerOptions options{.global_batch_size = draw(1, 6), .shuffle = shuffle, .seed = seed};
  const auto plain = global_batches(alone(), Sampler(samples, alone(), options).epoch(3));
  const at::Tensor lengths = options.lengths = at::arange(samples) * 7919 % 401;
  const auto grouped = global_batches(world(), Sampler(samples, world(), options).epoch(3));

  const std::int64_t whole = samples / options.global_batch_size;
  RC_ASSERT(grouped.size() == plain.size());
  RC_ASSERT(whole == std::ssize(plain) || grouped.back().equal(plain.back()));
  for (std::int64_t first = 0; first < whole; first += 50) {
    const auto lengths_in = [&](const std::vector<at::Tensor>& batches) {
      return lengths.take(at::stack(
          at::TensorList(batches).slice(first, std::min<std::int64_t>(50, whole - first))));
    };
    const at::Tensor found = lengths_in(grouped);
    const at::Tensor sorted = std::get<0>(lengths_in(plain).flatten().sort(0, /*descending=*/true));
    RC_ASSERT(found.index_select(0, found.select(1, 0).argsort(0, /*descending=*/true))
                  .flatten()
                  .equal(sorted));
  }
}

TEST(Sampler, RefusesBadWeightsAndLengthsOnEveryRank) {
  const auto error_for = [](const at::Tensor& weights, const at::Tensor& lengths) -> std::string {
    try {
      const bool is_faulty = world().rank() == 0;
      const Sampler sampler(3, world(),
                            {.global_batch_size = 1,
                             .weights = is_faulty ? weights : at::Tensor(),
                             .lengths = is_faulty ? lengths : at::Tensor()});
    } catch (const Error& error) {
      return error.what();
    }
    return {};
  };
  using ::testing::HasSubstr;
  EXPECT_THAT(error_for(at::ones({4}), {}), HasSubstr("weights of the shape [3], got float32[4]"));
  EXPECT_THAT(error_for(at::zeros({3}), {}), HasSubstr("a positive, finite sum"));
  EXPECT_THAT(error_for({}, at::arange(3).neg()),
              HasSubstr("lengths of 0 or more, got -1 for sample 1"));
  if (world().size() > 1) {
    EXPECT_THAT(error_for(at::ones({3}), {}), HasSubstr("no weights"));
  }
}

RC_GTEST_PROP(Sampler, DealsEachSampleOnceInAnOrderThatIgnoresWorldSize,
              (bool shuffle, bool drop_last, std::uint64_t seed)) {
  const std::int64_t samples = draw(0, 300);
  const SamplerOptions options{.global_batch_size = draw(1, 40),
                               .shuffle = shuffle,
                               .seed = seed,
                               .drop_last = drop_last,
                               .min_rows_per_rank = draw(1, 5)};
  const std::int64_t number = draw(0, 10);
  const auto batches = global_batches(world(), Sampler(samples, world(), options).epoch(number));
  const auto reference = global_batches(alone(), Sampler(samples, alone(), options).epoch(number));
  RC_ASSERT(batches.size() == reference.size());
  for (std::size_t i = 0; i < batches.size(); ++i) {
    RC_ASSERT(batches[i].equal(reference[i]));
    RC_ASSERT(batches[i].numel() == options.global_batch_size ||
              (!drop_last && i + 1 == batches.size()));
  }

  const at::Tensor order = joined(batches);
  RC_ASSERT(order.numel() == samples - (drop_last ? samples % options.global_batch_size : 0));
  RC_ASSERT(order.lt(samples).all().item<bool>());
  RC_ASSERT(at::bincount(order).le(1).all().item<bool>());
  if (!shuffle) RC_ASSERT(order.equal(at::arange(order.numel())));
}

RC_GTEST_PROP(Sampler, SharesAreEvenAndRespectTheMinimum, ()) {
  const std::int64_t rows = draw(1, 30);
  const std::int64_t least = draw(1, 6);
  const Sampler sampler(rows, world(), {.global_batch_size = rows, .min_rows_per_rank = least});
  std::vector<std::int64_t> shares = world().all_gather(sampler.epoch(0)[0].numel());
  std::erase(shares, 0);
  RC_ASSERT(std::ranges::min(shares) >= std::min(least, rows));
  RC_ASSERT(std::ranges::max(shares) - std::ranges::min(shares) <= 1);
  // No rank is left out that could have had its minimum.
  RC_ASSERT(std::ssize(shares) == ranks() || (std::ssize(shares) + 1) * least > rows);
}

TEST(Sampler, ThreeRowsGoAsThreeAndNone) {
  const Sampler sampler(3, world(), {.global_batch_size = 8, .min_rows_per_rank = 2});
  EXPECT_EQ(sampler.epoch(0)[0].numel(), rank() == 0 ? 3 : 0);
}

TEST(Sampler, StartsInMidEpoch) {
  const Sampler sampler(50, world(), {.global_batch_size = 8, .shuffle = true, .seed = 3});
  const Sampler::Epoch rest = sampler.epoch(2, /*first_batch=*/5);
  ASSERT_EQ(rest.size(), 2);
  EXPECT_TRUE(same(*rest.begin(), sampler.epoch(2)[5]));
  EXPECT_TRUE(same(rest[1], sampler.epoch(2)[6]));
  EXPECT_EQ(sampler.epoch(2, 7).size(), 0);
  EXPECT_THAT(error_of([&] { std::ignore = sampler.epoch(2, 8); }),
              HasSubstr("from 0 to 7, got 8"));
}

TEST(Sampler, NoPaddingIsScored) {
  for (const std::int64_t samples : {5, 2}) {
    std::int64_t seen = 0;
    std::int64_t correct = 0;
    for (const at::Tensor& rows : Sampler(samples, world(), {.global_batch_size = 4}).epoch(0)) {
      seen += rows.numel();
      correct += rows.eq(0).sum().item<std::int64_t>();
    }
    EXPECT_EQ(world().all_reduce(seen), samples);
    EXPECT_EQ(world().all_reduce(correct), 1);
  }
}

TEST(Sampler, TheOrderIsFixedForGood) {
  // Resumed runs rely on it. If this fails, the order has changed: undo that, not these numbers.
  const Sampler sampler(10, alone(), {.global_batch_size = 10, .shuffle = true, .seed = 1});
  EXPECT_TRUE(same(sampler.epoch(0)[0],
                   at::tensor(std::vector<std::int64_t>{6, 1, 7, 9, 3, 5, 2, 4, 8, 0})));
}

TEST(Sampler, EveryOrderOfATinySetIsEquallyLikely) {
  constexpr int kEpochs = 2400;
  const Sampler sampler(4, alone(), {.global_batch_size = 4, .shuffle = true});
  std::map<std::vector<std::int64_t>, int> counts;
  for (int number = 0; number < kEpochs; ++number) {
    const at::Tensor rows = sampler.epoch(number)[0];
    ++counts[{rows.const_data_ptr<std::int64_t>(), rows.const_data_ptr<std::int64_t>() + 4}];
  }
  ASSERT_EQ(counts.size(), 24);
  double chi_squared = 0;
  for (const auto& [order, count] : counts) chi_squared += (count - 100.0) * (count - 100.0) / 100;
  EXPECT_LT(chi_squared, 49.7);  // The 99.9th percentile at 23 degrees of freedom.
}

TEST(Sampler, ShufflesATrillionSamplesWithoutListingThem) {
  constexpr std::int64_t kSamples = 1'000'000'000'000;
  const Sampler sampler(kSamples, alone(), {.global_batch_size = 1000, .shuffle = true});
  const at::Tensor rows = sampler.epoch(0)[sampler.num_batches() - 1];
  EXPECT_LT(rows.max().item<std::int64_t>(), kSamples);
  EXPECT_NEAR(rows.to(at::kDouble).mean().item<double>() / kSamples, 0.5, 0.05);
}

TEST(Sampler, RefusesBadOrDifferingOptions) {
  EXPECT_THAT(error_of([] { Sampler(10, world(), {}); }),
              HasSubstr("global_batch_size to be at least 1, got 0"));
  LOCKSTEP_NEEDS_RANKS(> 1);
  const SamplerOptions options{
      .global_batch_size = 4, .shuffle = true, .seed = rank() == 1 ? 8U : 7U};
  EXPECT_THAT(error_of([&] { Sampler(10, world(), options); }),
              HasSubstr("a shuffle with seed 8, where rank 0 has a shuffle with seed 7"));
}

struct Numbers : torch::data::datasets::Dataset<Numbers> {
  torch::data::Example<> get(std::size_t index) override {
    const at::Tensor value = at::full({}, static_cast<std::int64_t>(index));
    return {value, value};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 12; }
};

TEST(DataLoader, ReshufflesEachEpochAndMarksEmptyBatches) {
  for (const std::size_t workers : {0, 2}) {
    // The last batch has two rows, so that ranks from 2 up get none.
    const Sampler sampler(12, world(), {.global_batch_size = 5, .shuffle = true, .seed = 4});
    const DataLoader loader(Numbers().map(torch::data::transforms::Stack<>()), sampler,
                            torch::data::DataLoaderOptions().workers(workers));
    const auto order_of = [&](std::int64_t number) {
      std::vector<at::Tensor> parts;
      for (const auto& batch : loader.epoch(number)) {
        EXPECT_EQ(batch.has_value(), parts.size() < 2 || rank() < 2);
        parts.push_back(
            at::cat(world().all_gather_ragged(batch ? batch->data : at::empty({0}, at::kLong))));
      }
      return joined(parts);
    };
    const at::Tensor first = order_of(0);
    const at::Tensor second = order_of(1);
    EXPECT_TRUE(same(first, joined(global_batches(world(), sampler.epoch(0)))));
    EXPECT_TRUE(same(std::get<0>(second.sort()), at::arange(12)));
    EXPECT_FALSE(first.equal(second));

    // An epoch that is left early does not spoil the next.
    EXPECT_TRUE(same((*loader.epoch(1, /*first_batch=*/1).begin())->data, sampler.epoch(1)[1]));
    EXPECT_TRUE(same(order_of(0), first));
  }
}

}  // namespace
}  // namespace lockstep::testing
