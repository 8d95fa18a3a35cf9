// More than 2^31 elements, which is past what one MPI call can count. Needs about 7 GB a rank.

#include <ATen/ATen.h>

#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 4096;

/// `rank + 1` throughout, but for a mark at the far end that shows a wrapped offset.
at::Tensor huge(int rank) {
  at::Tensor tensor = at::full({kCount}, rank + 1, at::kByte);
  tensor[-1] = 100 + rank;
  return tensor;
}

void expect_values(const at::Tensor& tensor, int throughout, int at_the_end) {
  const auto [least, most] = tensor.view(-1).slice(0, 0, -1).aminmax();
  EXPECT_EQ(least.item<int>(), throughout);
  EXPECT_EQ(most.item<int>(), throughout);
  EXPECT_EQ(tensor.view(-1)[-1].item<int>(), at_the_end);
}

TEST(Huge, AllReduceAndBroadcast) {
  const at::Tensor tensor = huge(rank());
  world().all_reduce(tensor);
  expect_values(tensor, 3, 201);
  if (rank() == 0) tensor.zero_();
  world().broadcast(tensor, 1);
  expect_values(tensor, 3, 201);
}

TEST(Huge, GatherAndScatter) {
  const at::Tensor parts = world().gather(huge(rank()), 1);
  expect_values(world().scatter(parts, 1), rank() + 1, 100 + rank());
}

TEST(Huge, ReduceScatterAndAllToAll) {
  const at::Tensor parts = huge(rank()).view({2, -1});
  expect_values(world().reduce_scatter(parts), 3, rank() == 1 ? 201 : 3);
  expect_values(world().all_to_all(parts)[1], 2, rank() == 1 ? 101 : 2);
}

}  // namespace
}  // namespace lockstep::testing
