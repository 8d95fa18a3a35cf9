// Gradient buckets beside a model's own streams, its own collectives, and its need for memory.

#include <c10/core/StreamGuard.h>

#include <lockstep/data_parallel.h>
#include <lockstep/differentiable.h>

#include "comm/internal/streams.h"
#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

TEST(Ordering, ACollectiveWithinBackwardNeverPairsWithABucket) {
  const std::vector leaves{parameter(1), parameter(1)};
  const auto& [trunk, head] = std::tie(leaves[0], leaves[1]);
  DataParallel parallel(leaves, world(), {.bucket_bytes = 1});
  // The head's bucket has the size of the user's sum, and leaves before it where the head is used.
  for (const bool last_skips_head : {false, true, false}) {
    for (const at::Tensor& leaf : leaves) leaf.mutable_grad().reset();
    const at::Tensor own = at::full({1}, 100, doubles());
    at::Tensor loss = on_backward(trunk, [&] { world().all_reduce(own); });
    if (!last_skips_head || !is_last()) loss = loss + head * 3;
    parallel.backward(loss, 1);

    EXPECT_TRUE(same(own, at::full({1}, 100.0 * ranks(), at::kDouble)));
    EXPECT_TRUE(has_gradient(trunk, 1));
    EXPECT_TRUE(has_gradient(head, 3.0 * (ranks() - (last_skips_head ? 1 : 0)) / ranks()));
  }
}

TEST(Ordering, ABucketThatIsSentEarlyForACollectiveStillGetsItsGradient) {
  const std::vector leaves{parameter(1), parameter(1)};
  DataParallel parallel(leaves, world(), {.bucket_bytes = 1});
  const at::Tensor own = at::ones({1}, doubles());
  const auto sum = [&] { world().all_reduce(own); };
  // Backward takes the later operations first, so the last rank meets the sum before either leaf.
  const at::Tensor loss = [&] {
    if (is_last()) return on_backward(leaves[0] * 2 + leaves[1] * 5, sum);
    const at::Tensor first = on_backward(leaves[0] * 2, sum);
    return first + leaves[1] * 5;
  }();
  parallel.backward(loss, 1);
  EXPECT_TRUE(same(own, at::full({1}, 1.0 * ranks(), at::kDouble)));
  EXPECT_TRUE(has_gradient(leaves[0], 2));
  EXPECT_TRUE(has_gradient(leaves[1], 5));
}

TEST(Ordering, ACollectiveMayComeInOneRanksLastPassAndAnothersFirst) {
  const std::vector leaves{parameter(1), parameter(1)};
  DataParallel parallel(leaves, world(), {.bucket_bytes = 1});
  const at::Tensor own = at::full({1}, 100, doubles());
  const at::Tensor first = on_backward(leaves[0] * 2, [&] { world().all_reduce(own); });
  const at::Tensor loss = first + leaves[1] * 5;
  if (is_last()) parallel.accumulate(loss, 1);
  is_last() ? parallel.idle() : parallel.backward(loss, 1);
  EXPECT_TRUE(same(own, at::full({1}, 100.0 * ranks(), at::kDouble)));
  EXPECT_TRUE(has_gradient(leaves[0], 2));
  EXPECT_TRUE(has_gradient(leaves[1], 5));
}

TEST(Ordering, AllRanksMakeTheirNcclCallsInOneOrder) {
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  const Group other = world().split(0);
  std::vector<at::Tensor> leaves;
  for (int size = 1; size <= 6; ++size)
    leaves.push_back(at::ones({size}, doubles()).requires_grad_());
  DataParallel parallel(leaves, world(), {.bucket_bytes = 1});
  const at::Tensor own = at::ones({7}, doubles());
  other.all_reduce(own);
  for (const bool exchanges : {false, true, false, true}) {
    take_link_log();
    for (const at::Tensor& leaf : leaves) leaf.mutable_grad().reset();
    std::vector<Pending> started{other.broadcast_async(at::ones({8}, doubles()))};
    // Each rank leaves out other parameters, and backward makes calls in two groups between them.
    at::Tensor loss = leaves[0].sum();
    for (int layer = 1; layer < 6; ++layer) {
      loss = on_backward(loss, [&, layer] {
        if (layer % 2 == 0) return world().all_reduce(own);
        started.push_back(other.all_gather_async(at::ones({8 + layer}, doubles())));
      });
      if (exchanges && layer == 3) loss = differentiable::all_reduce(loss, other, Reduce::mean);
      if (layer % ranks() != rank()) loss = loss + leaves[layer].sum();
    }
    parallel.backward(loss, 1);
    for (Pending& pending : started) pending.wait();

    const std::vector<std::string> calls = take_link_log();
    std::string order;
    // The communicators' numbers are each process's own.
    for (const std::string& call : calls) order += call.substr(0, call.rfind(" in ")) + '\n';
    EXPECT_GE(calls.size(), 12);
    EXPECT_TRUE(identical_on_all_ranks(at::from_blob(order.data(), {std::ssize(order)}, at::kByte)))
        << order;
    for (int layer = 1; layer < 6; ++layer)
      EXPECT_TRUE(same(leaves[layer].grad(),
                       at::full_like(leaves[layer], (ranks() - 1.0) / ranks()), 1e-12));
  }
}

TEST(Ordering, RanksOnTheCpuAndOnGpusClipAndAccumulateAlike) {
  const auto make = [] {
    return at::ones({1 << 17}, is_last() ? at::kCPU : device()).requires_grad_();
  };
  const std::vector leaves{make(), make()};
  DataParallel parallel(leaves, world());
  for (int step = 0; step < 2; ++step) {
    parallel.backward((leaves[0].sum() + leaves[1].sum()) * ranks(), 1);
    EXPECT_NEAR(parallel.clip_grad_norm(1e9).item<double>(), 512 * ranks() * (step + 1), 0.1);
  }
}

TEST(Ordering, ABucketWaitsForEveryStreamThatFilledIt) {
  const auto make = [] { return at::ones({1 << 16}, doubles()).requires_grad_(); };
  const std::vector leaves{make(), make()};
  DataParallel parallel(leaves, world());
  const c10::Stream main = detail::current_stream(device());
  const c10::Stream side =
      c10::impl::VirtualGuardImpl(device().type()).getStreamFromGlobalPool(device());
  const std::int64_t complaints = mock_count("complaints");
  for (int step = 0; step < 2; ++step) {
    for (const at::Tensor& leaf : leaves) leaf.mutable_grad().reset();
    const at::Tensor first = (leaves[0] * (rank() + 1)).sum();
    at::Tensor second;
    {
      const c10::StreamGuard aside(side);
      detail::wait_for_stream(main);
      second = (leaves[1] * (rank() + 1)).sum();
    }
    detail::wait_for_stream(side);
    parallel.backward(first + second, 1);
    for (const at::Tensor& leaf : leaves) EXPECT_TRUE(has_gradient(leaf, (ranks() + 1) / 2.0));
  }
  EXPECT_EQ(mock_count("complaints"), complaints);
}

/// Takes all the GPU's memory that is left in large blocks.
std::vector<at::Tensor> fill_gpu() {
  std::vector<at::Tensor> blocks;
  for (std::int64_t bytes = 1 << 30; bytes >= 2 << 20;) {
    try {
      blocks.push_back(at::empty({bytes}, at::device(device()).dtype(at::kByte)));
    } catch (const c10::OutOfMemoryError&) {
      bytes /= 2;
    }
  }
  return blocks;
}

TEST(Ordering, ABfloat16BucketLeavesEvenFromAFullGpu) {
  // Ranks may share a real GPU.
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  const std::vector leaves{at::ones({}, device()).requires_grad_(),
                           at::ones({1}, device()).requires_grad_(),
                           at::ones({1 << 20}, device()).requires_grad_()};
  // The last two share a bucket. Memory is short from just before it is full, until the next one.
  DataParallel parallel(leaves, world(),
                        {.bucket_bytes = (4 << 20) + 1, .bfloat16_transfer = true});
  std::vector<at::Tensor> filler;
  const at::Tensor late = on_backward(leaves[0] * 2, [&] { filler.clear(); });
  const at::Tensor small = on_backward(leaves[1].sum(), [&] {
    if (is_last()) filler = fill_gpu();
  });
  parallel.backward((late + small + leaves[2].sum() * 4) * ranks(), 1);
  EXPECT_TRUE(has_gradient(leaves[0], 2 * ranks()));
  EXPECT_TRUE(has_gradient(leaves[1], ranks()));
  EXPECT_TRUE(has_gradient(leaves[2], 4 * ranks()));
}

TEST(Ordering, BucketsThatDoNotFitOnOneRankAreRefusedOnAll) {
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  const at::Tensor weight = at::ones({1 << 20}, device()).requires_grad_();
  const std::vector<at::Tensor> filler = is_last() ? fill_gpu() : std::vector<at::Tensor>();
  EXPECT_THAT(error_of([&] { DataParallel({weight}, world()); }),
              AllOf(HasSubstr(last_rank()), HasSubstr("out of memory")));
}

}  // namespace
}  // namespace lockstep::testing
