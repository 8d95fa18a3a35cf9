// Staging on tensors of many pieces. The other suites cover its types, shapes and errors.

#include <lockstep/data_parallel.h>

#include "comm/src/collectives/group_impl.h"
#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

/// Each rank's `[ranks, length]`, drawn alike on all. Sums of these are exact.
at::Tensor all_values(std::int64_t length, int seed) {
  return at::randint(1, 1000, {ranks(), ranks(), length}, at::detail::createCPUGenerator(seed),
                     at::kFloat);
}

TEST(Staging, CallsOfManyPiecesFollowEachOtherWithoutAWait) {
  int seed = 0;
  for (const std::int64_t length : {(6 << 20) / ranks() + 3, 1, 300'001, 67}) {
    const at::Tensor all = all_values(length, ++seed);
    const at::Tensor own = all[rank()].to(device());
    const int root = seed % ranks();
    const at::Tensor sum = own.clone();
    const at::Tensor sent = own.clone();
    const at::Tensor least = own.clone();
    world().all_reduce(at::ones({1}, device()));
    std::ignore = world().all_to_all(own);

    std::vector<at::Tensor> found;
    const GpuCost cost = cost_of([&] {
      world().all_reduce(sum);
      world().broadcast(sent, root);
      world().reduce(least, Reduce::min, root);
      found = {world().reduce_scatter(own), world().all_gather(own[0]), world().all_to_all(own),
               world().scatter(own, root), world().gather(own[1], root)};
    });
    EXPECT_EQ(cost.waits, 0);
    EXPECT_EQ(cost.nccl_calls, 0);
    EXPECT_TRUE(same(sum, all.sum(0)));
    EXPECT_TRUE(same(sent, all[root]));
    EXPECT_TRUE(same(least, rank() == root ? all.amin(0) : all[rank()]));
    EXPECT_TRUE(same(found[0], all.sum(0)[rank()]));
    EXPECT_TRUE(same(found[1], all.select(1, 0)));
    EXPECT_TRUE(same(found[2], all.select(1, rank())));
    EXPECT_TRUE(same(found[3], all[root][rank()]));
    EXPECT_TRUE(same(found[4], rank() == root ? all.select(1, 1) : at::Tensor()));
  }
}

TEST(Staging, EveryRankGetsTheSameBits) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const at::Tensor all =
        at::randn({ranks(), 1'000'003}, at::detail::createCPUGenerator(1)).to(dtype);
    const at::Tensor mean = all[rank()].to(device());
    world().all_reduce(mean, Reduce::mean);
    EXPECT_TRUE(identical_on_all_ranks(mean));
    EXPECT_TRUE(same(mean, all.to(at::kDouble).mean(0).to(dtype), 1e-6, 0.01));
  }
}

TEST(Staging, PinsNoMoreForALargeTensorNorForGroupsThatAreGone) {
  if (!on_mock_gpus()) GTEST_SKIP() << "needs the mock's counts";
  world().all_reduce(at::ones({1}, device()));
  const std::int64_t before = mock_count("pinned_bytes");
  const at::Tensor large = at::ones({24 << 20}, device());
  world().all_reduce(large);
  EXPECT_EQ(large.sum(at::kDouble).item<double>(), large.numel() * ranks());
  EXPECT_EQ(mock_count("pinned_bytes"), before);

  std::vector<std::int64_t> pinned;
  for (int round = 0; round < 3; ++round) {
    world().split(0).all_reduce(at::ones({1}, device()));
    detail::GroupAccess::state(world()).queue().synchronize();
    pinned.push_back(mock_count("pinned_bytes"));
  }
  EXPECT_EQ(pinned.back(), pinned.front());
}

TEST(Staging, BucketsLeaveDuringBackwardWithoutAWait) {
  if (!on_mock_gpus()) GTEST_SKIP() << "needs the mock's counts";
  const auto make = [] { return at::ones({1 << 20}, device()).requires_grad_(); };
  const std::vector leaves{make(), make()};
  DataParallel parallel(leaves, world(), {.bucket_bytes = 1, .check_replicas = false});
  for (int step = 0; step < 3; ++step) {
    for (const at::Tensor& leaf : leaves) leaf.mutable_grad().reset();
    std::int64_t copies_in_between = -mock_count("copies");
    const at::Tensor late =
        on_backward(leaves[0], [&] { copies_in_between += mock_count("copies"); });
    const at::Tensor loss = (late.sum() + leaves[1].sum()) * (rank() + 1);
    const GpuCost cost = cost_of([&] { parallel.backward(loss, 1); });
    if (step == 0) continue;
    EXPECT_EQ(cost.waits, 0);
    // A bucket has at least a piece out and one in for each rank, in both of its halves.
    EXPECT_GE(copies_in_between, 2 * ranks() + 2);
    for (const at::Tensor& leaf : leaves)
      EXPECT_TRUE(same(leaf.grad(), at::full({1 << 20}, (ranks() + 1) / 2.0), 1e-6));
  }
}

}  // namespace
}  // namespace lockstep::testing
