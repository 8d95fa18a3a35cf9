#include <chrono>
#include <thread>

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "tests/comm/tensor_cases.h"
#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

TEST(Async, ProgressesWhileTheCallerStaysOutOfLockstep) {
  // Far more than MPI would send without being called again.
  const at::Tensor tensor = at::ones({1 << 20}, device());
  Pending pending = world().all_reduce_async(tensor);
  // `is_ready` only looks, so without progress this would last until the test's deadline.
  while (!pending.is_ready()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  pending.wait();
  EXPECT_TRUE(same(tensor, at::full_like(tensor, ranks())));
}

TEST(Async, OnTheHostReturnsBeforeTheOtherRanksHaveCalled) {
  const Group aside = world().split(0);
  const at::Tensor tensor = at::ones({3});
  // The others start only after rank 0 has got past its call.
  if (rank() != 0) aside.barrier();
  Pending pending = world().all_reduce_async(tensor);
  if (rank() == 0) aside.barrier();
  pending.wait();
  EXPECT_TRUE(same(tensor, at::full_like(tensor, ranks())));
}

TEST(Async, BlockingCallsQueueBehindIt) {
  const at::Tensor tensor = at::ones({50'000}, device());
  Pending pending = world().all_reduce_async(tensor);
  EXPECT_EQ(world().all_reduce(2), 2 * ranks());
  pending.wait();
  pending.wait();
  EXPECT_TRUE(same(tensor, at::full_like(tensor, ranks())));
}

RC_GTEST_PROP(Async, EachFormGivesWhatItsBlockingOneDoes, ()) {
  const auto c = TensorCase::draw(/*overwritten=*/true);
  const auto own = [&] { return c.arrange(c.values(rank()).clone()); };
  const auto parts = [&] { return c.arrange(c.values(rank(), c.parts_shape()).clone()); };
  const at::Tensor all = c.all_values(c.shape);
  const at::Tensor for_this_rank = c.all_values(c.parts_shape()).select(1, rank());
  const bool is_root = rank() == c.root;

  // All are under way at once.
  const std::array written{own(), own(), own(), parts(), own()};
  std::vector<Pending> in_place{world().barrier_async(),
                                world().broadcast_async(written[0], c.root),
                                world().all_reduce_async(written[1], c.op),
                                world().reduce_async(written[2], c.op, c.root),
                                world().all_gather_into_async(written[3], own()),
                                world().reduce_scatter_into_async(written[4], parts(), c.op)};
  std::vector<PendingTensor> single{
      world().all_gather_async(own()), world().gather_async(own(), c.root),
      world().scatter_async(parts(), c.root), world().reduce_scatter_async(parts(), c.op),
      world().all_to_all_async(parts())};
  std::vector<PendingTensors> ragged{world().all_gather_ragged_async(own()),
                                     world().gather_ragged_async(own(), c.root),
                                     world().all_to_all_ragged_async(parts().unbind())};

  LOCKSTEP_PROPERTY(c.equals(at::stack(ragged[2].get()), for_this_rank));
  LOCKSTEP_PROPERTY(
      ::testing::AssertionResult(std::ssize(ragged[1].get()) == (is_root ? ranks() : 0)));
  LOCKSTEP_PROPERTY(c.equals(at::stack(ragged[0].get()), all));
  LOCKSTEP_PROPERTY(c.equals(single[4].get(), for_this_rank));
  LOCKSTEP_PROPERTY(c.reduces(single[3].get(), for_this_rank));
  LOCKSTEP_PROPERTY(c.equals(single[2].get(), for_this_rank[c.root]));
  LOCKSTEP_PROPERTY(is_root ? c.equals(single[1].get(), all) : same(single[1].get(), {}));
  LOCKSTEP_PROPERTY(c.equals(single[0].get(), all));
  for (Pending& pending : in_place) pending.wait();
  LOCKSTEP_PROPERTY(c.equals(written[0], all[c.root]));
  LOCKSTEP_PROPERTY(c.reduces(written[1], all));
  LOCKSTEP_PROPERTY(is_root ? c.reduces(written[2], all) : c.equals(written[2], all[rank()]));
  LOCKSTEP_PROPERTY(c.equals(written[3], all));
  LOCKSTEP_PROPERTY(c.reduces(written[4], for_this_rank));
}

TEST(Async, OnAnyDeviceReturnsAtOnceAndPairsWithTheBlockingForm) {
  const Group aside = world().split(0);
  const at::Tensor own = at::full({2}, rank(), device());
  std::optional<PendingTensor> pending;
  if (rank() == 0) pending = world().all_gather_async(own);
  aside.barrier();
  const at::Tensor all = pending ? pending->get() : world().all_gather(own);
  EXPECT_TRUE(same(all, at::arange(ranks()).unsqueeze(1).expand({-1, 2})));
}

TEST(Async, AMismatchIsThrownByTheWait) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  PendingTensor pending = world().all_gather_async(at::ones({is_last() ? 3 : 2}, device()));
  EXPECT_THAT(error_of<MismatchError>([&] { pending.wait(); }),
              AllOf(HasSubstr("float32[3]"), HasSubstr("async_test.cpp")));
  EXPECT_EQ(world().all_reduce(1), ranks());
}

TEST(Async, OutlivesTheHandleOfItsGroup) {
  const at::Tensor tensor = at::ones({3}, device());
  Pending pending = world().split(0).all_reduce_async(tensor, Reduce::sum);
  pending.wait();
  EXPECT_TRUE(same(tensor, at::full_like(tensor, ranks())));
}

}  // namespace
}  // namespace lockstep::testing
