#include <chrono>
#include <thread>

#include <ATen/ATen.h>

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

TEST(Async, OutlivesTheHandleOfItsGroup) {
  const at::Tensor tensor = at::ones({3}, device());
  Pending pending = world().split(0).all_reduce_async(tensor, Reduce::sum);
  pending.wait();
  EXPECT_TRUE(same(tensor, at::full_like(tensor, ranks())));
}

}  // namespace
}  // namespace lockstep::testing
