// Every collective against a local computation.

#include <ATen/ATen.h>
#include <rapidcheck/gtest.h>

#include "comm/src/collectives/group_impl.h"
#include "tests/comm/mpi/reductions.h"
#include "tests/comm/tensor_cases.h"
#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

RC_GTEST_PROP(Collectives, Broadcast, ()) {
  const auto c = TensorCase::draw(/*overwritten=*/true);
  const at::Tensor tensor = c.arrange(c.values(rank()));
  world().broadcast(tensor, c.root);
  LOCKSTEP_PROPERTY(c.equals(tensor, c.values(c.root)));
}

RC_GTEST_PROP(Collectives, AllReduce, ()) {
  const auto c = TensorCase::draw(/*overwritten=*/true);
  const at::Tensor tensor = c.arrange(c.values(rank()));
  world().all_reduce(tensor, c.op);
  LOCKSTEP_PROPERTY(c.reduces(tensor, c.all_values(c.shape)));
  LOCKSTEP_PROPERTY(identical_on_all_ranks(tensor.resolve_conj()));
}

RC_GTEST_PROP(Collectives, AllReduceAsync, ()) {
  const auto first = TensorCase::draw(/*overwritten=*/true);
  const auto second = TensorCase::draw(/*overwritten=*/true);
  const at::Tensor one = first.arrange(first.values(rank()));
  const at::Tensor other = second.arrange(second.values(rank()));
  Pending earlier = world().all_reduce_async(one, first.op);
  Pending later = world().all_reduce_async(other, second.op);
  later.wait();
  earlier.wait();
  LOCKSTEP_PROPERTY(first.reduces(one, first.all_values(first.shape)));
  LOCKSTEP_PROPERTY(second.reduces(other, second.all_values(second.shape)));
}

RC_GTEST_PROP(Collectives, Reduce, ()) {
  const auto c = TensorCase::draw(/*overwritten=*/true);
  const at::Tensor tensor = c.arrange(c.values(rank()));
  world().reduce(tensor, c.op, c.root);
  LOCKSTEP_PROPERTY(rank() == c.root ? c.reduces(tensor, c.all_values(c.shape))
                                     : c.equals(tensor, c.values(rank())));
}

RC_GTEST_PROP(Collectives, AllGather, ()) {
  const auto c = TensorCase::draw();
  LOCKSTEP_PROPERTY(
      c.equals(world().all_gather(c.arrange(c.values(rank()))), c.all_values(c.shape)));
}

RC_GTEST_PROP(Collectives, AllGatherInto, (bool in_place)) {
  const auto c = TensorCase::draw(/*overwritten=*/true);
  const at::Tensor parts = c.arrange(c.values(rank(), c.parts_shape()));
  const at::Tensor own = c.arrange(c.values(rank()));
  world().all_gather_into(parts, in_place ? parts[rank()].copy_(own) : own);
  LOCKSTEP_PROPERTY(c.equals(parts, c.all_values(c.shape)));
}

RC_GTEST_PROP(Collectives, Gather, ()) {
  const auto c = TensorCase::draw();
  const at::Tensor gathered = world().gather(c.arrange(c.values(rank())), c.root);
  LOCKSTEP_PROPERTY(c.equals(gathered, rank() == c.root ? c.all_values(c.shape) : at::Tensor()));
}

RC_GTEST_PROP(Collectives, RaggedGathers, (bool to_all)) {
  const auto c = TensorCase::draw();
  std::vector shapes(ranks(), c.shape);
  for (auto& shape : shapes) {
    for (std::int64_t& extent : shape)
      extent = *rc::gen::elementOf(std::vector{extent, extent + 1, extent / 2});
  }
  const at::Tensor own = c.arrange(c.values(rank(), shapes[rank()]));
  const auto gathered =
      to_all ? world().all_gather_ragged(own) : world().gather_ragged(own, c.root);

  const int expected = to_all || rank() == c.root ? ranks() : 0;
  LOCKSTEP_PROPERTY(::testing::AssertionResult(std::ssize(gathered) == expected));
  for (int from = 0; from < ranks(); ++from) {
    LOCKSTEP_PROPERTY(expected == 0 ? ::testing::AssertionSuccess()
                                    : c.equals(gathered[from], c.values(from, shapes[from])));
  }
}

RC_GTEST_PROP(Collectives, Scatter, ()) {
  const auto c = TensorCase::draw();
  const at::Tensor part = world().scatter(c.arrange(c.values(rank(), c.parts_shape())), c.root);
  LOCKSTEP_PROPERTY(c.equals(part, c.values(c.root, c.parts_shape())[rank()]));
}

RC_GTEST_PROP(Collectives, ReduceScatter, ()) {
  const auto c = TensorCase::draw();
  const at::Tensor part =
      world().reduce_scatter(c.arrange(c.values(rank(), c.parts_shape())), c.op);
  LOCKSTEP_PROPERTY(c.reduces(part, c.all_values(c.parts_shape()).select(1, rank())));
}

RC_GTEST_PROP(Collectives, AllToAll, ()) {
  const auto c = TensorCase::draw();
  const at::Tensor received = world().all_to_all(c.arrange(c.values(rank(), c.parts_shape())));
  LOCKSTEP_PROPERTY(c.equals(received, c.all_values(c.parts_shape()).select(1, rank())));
}

RC_GTEST_PROP(Collectives, ReduceScatterIntoItsOwnPart, ()) {
  const auto c = TensorCase::draw(/*overwritten=*/true);
  const at::Tensor parts = c.arrange(c.values(rank(), c.parts_shape()));
  world().reduce_scatter_into(parts[rank()], parts, c.op);
  LOCKSTEP_PROPERTY(c.reduces(parts[rank()], c.all_values(c.parts_shape()).select(1, rank())));
}

RC_GTEST_PROP(Collectives, UnevenAllToAll, ()) {
  const auto c = TensorCase::draw();
  std::vector<std::int64_t> lengths(ranks() * ranks());
  for (std::int64_t& length : lengths) length = draw(0, 4);
  const auto part = [&](int from, int to) {
    return c.values(from * ranks() + to, {lengths[from * ranks() + to], to + 1});
  };
  std::vector<at::Tensor> parts(ranks());
  for (int to = 0; to < ranks(); ++to)
    parts[to] = part(rank(), to).t().contiguous().t().to(c.device);
  const std::vector<at::Tensor> received = world().all_to_all_ragged(parts);
  for (int from = 0; from < ranks(); ++from)
    LOCKSTEP_PROPERTY(c.equals(received[from], part(from, rank())));
}

TEST(Collectives, AnUnevenAllToAllTakesSeveralRoundsAndRefusesBadParts) {
  const auto part = [](int from, int to) {
    return at::arange(from == 0 && to == ranks() - 1 ? (5 << 20) / ranks() : from) + to;
  };
  std::vector<at::Tensor> parts(ranks());
  for (int to = 0; to < ranks(); ++to) parts[to] = part(rank(), to).to(device());
  const std::vector<at::Tensor> received = world().all_to_all_ragged(parts);
  for (int from = 0; from < ranks(); ++from) EXPECT_TRUE(same(received[from], part(from, rank())));

  if (is_last()) parts.pop_back();
  EXPECT_THAT(error_of([&] { std::ignore = world().all_to_all_ragged(parts); }),
              AllOf(HasSubstr(last_rank()), HasSubstr("one for each rank")));
  EXPECT_THAT(error_of([] { world().reduce_scatter_into(at::ones({3}), at::ones({ranks(), 2})); }),
              HasSubstr("expected room for float32[2]"));
}

TEST(Collectives, TakeThePathUnderTest) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  detail::GroupImpl& group = detail::GroupAccess::state(world());
  EXPECT_EQ(group.host().name(), test_path() == "mpi"        ? "MPI"
                                 : test_path() == "messages" ? "messages"
                                 : test_path() == "nodes"    ? "shared window + MPI"
                                                             : "shared window");
  world().all_reduce(at::ones({1}, device()));
  EXPECT_EQ(group.may_use_gpu_link(device()), test_path().starts_with("cuda"));
  if (!group.may_use_gpu_link(device())) return;
  EXPECT_EQ(group.link().for_size(1).name(), test_path() == "cuda-nccl" ? "NCCL" : "staging");
}

TEST(Collectives, ACheckCrossesTheNetworkFromOneRankOfEachNode) {
  if (test_path() != "nodes") GTEST_SKIP() << "needs several nodes";
  const int before = mpi_reductions;
  world().barrier();
  EXPECT_EQ(mpi_reductions - before, world().local_rank() == 0 ? 1 : 0);
}

TEST(Collectives, OnlyTheRootOfAScatterNeedsATensor) {
  for (const at::Device place : {at::Device(at::kCPU), device()}) {
    const at::Tensor parts = at::arange(ranks() * 2).view({-1, 2}).to(place);
    const at::Tensor part = world().scatter(rank() == 0 ? parts : at::Tensor());
    EXPECT_TRUE(same(part, parts[rank()]));
    EXPECT_EQ(part.device(), place);
  }
}

TEST(Collectives, HalfPrecisionAccumulatesInFloat) {
  LOCKSTEP_NEEDS_RANKS(> 2);
  for (const std::int64_t count : {1, 100'000}) {
    // Added one at a time in their own type, the ones would vanish and the mean would overflow.
    const at::Tensor sum = at::full({count},
                                    rank() == 0  ? 256
                                    : rank() < 3 ? 1
                                                 : 0,
                                    at::kBFloat16)
                               .to(device());
    const at::Tensor mean = at::full({count}, 60'000, at::kHalf).to(device());
    world().all_reduce(sum);
    world().all_reduce(mean, Reduce::mean);
    EXPECT_TRUE(same(sum, at::full({count}, 258, at::kBFloat16)));
    EXPECT_TRUE(same(mean, at::full({count}, 60'000, at::kHalf)));
  }
}

TEST(Collectives, GatherReadsValuesNotMemory) {
  const auto matrix = [](int rank) { return at::arange(1, 5).view({2, 2}) + 4 * rank; };
  const at::Tensor columns = world().all_gather(matrix(rank()).to(device()).select(1, 1));
  EXPECT_TRUE(same(columns.view(-1), at::arange(2, 4 * ranks() + 1, 2)));

  const at::Tensor expanded = world().all_gather(at::full({1}, rank(), device()).expand({3}));
  EXPECT_TRUE(same(expanded, at::arange(ranks()).unsqueeze(1).expand({-1, 3})));

  const at::Tensor image = at::arange(24).view({1, 2, 3, 4});
  const at::Tensor images =
      world().all_gather(image.contiguous(at::MemoryFormat::ChannelsLast).to(device()));
  EXPECT_TRUE(same(images[ranks() - 1], image));
}

TEST(Collectives, RaggedPartsLongerThanOneRound) {
  const auto part = [](int rank) { return at::arange(rank == 0 ? 5'000'000 : rank); };
  const auto gathered = world().all_gather_ragged(part(rank()).to(device()));
  for (int from = 0; from < ranks(); ++from) EXPECT_TRUE(gathered[from].cpu().equal(part(from)));
}

TEST(Collectives, Scalars) {
  const int last = ranks() - 1;
  const int total = ranks() * last / 2;
  EXPECT_EQ(world().all_reduce(rank()), total);
  EXPECT_DOUBLE_EQ(world().all_reduce(rank() * 1.0, Reduce::mean), last / 2.0);
  EXPECT_EQ(world().all_reduce((1ULL << 63) + rank(), Reduce::max), (1ULL << 63) + last);
  EXPECT_EQ(world().broadcast(rank() + 0.5F, last), last + 0.5F);
  EXPECT_EQ(world().reduce(rank(), Reduce::sum, 0), rank() == 0 ? total : rank());
  EXPECT_EQ(world().all_gather(static_cast<char>('a' + rank())).back(), 'a' + last);
  EXPECT_EQ(world().gather(rank() == 0, last).size(), rank() == last ? ranks() : 0);
  EXPECT_TRUE(world().any(rank() == last));
  EXPECT_FALSE(world().any(false));
  EXPECT_EQ(world().all(rank() == last), ranks() == 1);
}

TEST(Collectives, TakeParametersAndInferenceTensors) {
  const at::Tensor parameter = at::ones({3}, device()).requires_grad_();
  world().all_reduce(parameter);
  EXPECT_TRUE(same(parameter, at::full({3}, ranks(), at::kFloat)));
  EXPECT_FALSE(world().all_gather(parameter).requires_grad());

  const c10::InferenceMode inference;
  const at::Tensor scores = at::ones({3, 2}, device()).t();
  world().all_reduce_async(scores).wait();
  EXPECT_TRUE(same(scores, at::full({2, 3}, ranks(), at::kFloat)));
}

TEST(Collectives, AutogradNoticesThatASavedTensorWasOverwritten) {
  const at::Tensor input = at::ones({3}, device());
  const at::Tensor loss = (at::ones({3}, device()).requires_grad_() * input).sum();
  world().all_reduce(input);
  EXPECT_THAT(error_of<c10::Error>([&] { loss.backward(); }), HasSubstr("inplace operation"));
}

}  // namespace
}  // namespace lockstep::testing
