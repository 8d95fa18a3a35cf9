#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/launcher/cores.h"
#include "comm/src/collectives/arguments.h"
#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

/// Whether `group` is the world ranks for which `belongs` holds, in order, and works.
void expect_members(const Group& group, const std::function<bool(int)>& belongs) {
  std::vector<std::int64_t> expected;
  for (int other = 0; other < ranks(); ++other) {
    if (belongs(other)) expected.push_back(other);
  }
  EXPECT_TRUE(same(group.all_gather(at::full({}, rank(), device())), at::tensor(expected)));
  EXPECT_EQ(expected.at(group.rank()), rank());
  const at::Tensor large = at::ones({100'000}, device());
  group.all_reduce(large);
  EXPECT_TRUE(same(large, at::full_like(large, group.size())));
}

int node_of(int rank) {
  return test_path() == "nodes" ? rank / 2 : 0;
}

TEST(Groups, ReduceSharedTensorsWhicheverEachRankPasses) {
  constexpr std::int64_t kCount = 50'000;
  const at::Tensor one = world().allocate_shared({2, kCount}, at::kDouble);
  const at::Tensor other = world().allocate_shared({2, kCount}, at::kDouble);
  EXPECT_TRUE(same(one, at::zeros({2, kCount}, at::kDouble)));
  const at::Tensor values = at::arange(kCount, at::kDouble);
  // The last rank passes the same part, another part, another tensor, and ordinary memory.
  for (const at::Tensor& of_last : {one[1], one[0], other[1], at::empty_like(values)}) {
    const at::Tensor own = (is_last() ? of_last : one[1]).copy_(values + rank());
    world().all_reduce(own);
    EXPECT_TRUE(same(own, values * ranks() + ranks() * (ranks() - 1) / 2));
  }
  EXPECT_EQ(world().allocate_shared({0}).numel(), 0);
  EXPECT_THAT(error_of([] { std::ignore = world().allocate_shared({-1}); }), HasSubstr("negative"));
}

TEST(Groups, SplitByAnyColour) {
  expect_members(world().split(-(rank() % 2)), [](int other) { return other % 2 == rank() % 2; });
  expect_members(world().split(rank()), [](int other) { return other == rank(); });
}

TEST(Groups, SplitAgain) {
  const Group most = world().split(rank() == 0 ? 0 : 1);
  expect_members(most.node(), [](int other) {
    return (other == 0) == (rank() == 0) && node_of(other) == node_of(rank());
  });
}

TEST(Groups, NodeFollowsTheTopology) {
  expect_members(world().node(), [](int other) { return node_of(other) == node_of(rank()); });
  EXPECT_EQ(world().node_index(), node_of(rank()));
  EXPECT_EQ(world().node_count(), node_of(ranks() - 1) + 1);
  EXPECT_EQ(world().local_rank(), test_path() == "nodes" ? rank() % 2 : rank());
  EXPECT_EQ(world().local_size(), world().node().size());
}

TEST(Groups, SplitEveryTakesConsecutiveRanks) {
  for (int n = 1; n <= ranks(); ++n) {
    if (ranks() % n == 0) {
      expect_members(world().split_every(n), [n](int other) { return other / n == rank() / n; });
    } else {
      EXPECT_THAT(error_of([n] { std::ignore = world().split_every(n); }),
                  HasSubstr(fmt::format("{} ranks do not divide into groups of {}", ranks(), n)));
    }
  }
}

TEST(Groups, SplitEveryAcceptsExactlyTheDivisorsUpTo64) {
  for (int size = 1; size <= 64; ++size) {
    std::vector<int> fitting;
    for (int n = 1; n <= size; ++n) {
      if (size / n * n == size) fitting.push_back(n);
    }
    for (int n = -1; n <= 64; ++n) {
      const std::string refusal =
          fmt::format("{} ranks do not divide into groups of {}. The sizes that would: {}.", size,
                      n, fmt::join(fitting, ", "));
      EXPECT_EQ(detail::split_every_problem(size, n),
                std::ranges::count(fitting, n) == 1 ? "" : refusal);
    }
  }
}

TEST(Seeds, DifferByRankAndRepeat) {
  const auto mask = [] { return at::dropout(at::ones({256}), 0.5, /*train=*/true); };
  world().seed_per_rank(7);
  const at::Tensor first = mask();
  world().seed_per_rank(7);
  EXPECT_TRUE(same(mask(), first));

  const at::Tensor masks = world().all_gather(first);
  for (int other = 0; other < rank(); ++other) EXPECT_FALSE(masks[other].equal(first));
  at::manual_seed(7);
  EXPECT_TRUE(same(masks[0], mask()));
}

cpu_set_t cores(int first, int count) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int core = first; core < first + count; ++core) CPU_SET(core, &set);
  return set;
}

TEST(CoreShare, SplitsWhatRanksHaveInCommon) {
  const auto share = [](const std::vector<cpu_set_t>& all, std::optional<double> quota = {}) {
    return static_cast<int>(detail::core_share(all.front(), all, quota));
  };
  EXPECT_EQ(share(std::vector(2, cores(0, 8))), 4);
  EXPECT_EQ(share({cores(0, 4), cores(4, 4)}), 4);
  EXPECT_EQ(share(std::vector(6, cores(0, 6))), 1);
  EXPECT_EQ(share(std::vector(4, cores(0, 2))), 0);
  EXPECT_EQ(share(std::vector(2, cores(0, 64)), /*quota=*/6), 3);
}

TEST(Groups, ComeFromAListOfRanks) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const std::optional<Group> ends = world().subgroup({ranks() - 1, 0});
  EXPECT_EQ(ends.has_value(), rank() == 0 || is_last());
  if (ends) {
    EXPECT_EQ(ends->rank(), is_last() ? 1 : 0);
    EXPECT_THAT(ends->all_gather(rank()), ElementsAre(0, ranks() - 1));
  }
  EXPECT_THAT(error_of<MismatchError>([] { std::ignore = world().subgroup({is_last() ? 1 : 0}); }),
              HasSubstr("subgroup(1)"));
  for (const std::vector<int>& bad : {std::vector{0, 0}, {ranks()}, {}})
    EXPECT_THAT(error_of([&] { std::ignore = world().subgroup(bad); }), HasSubstr("each once"));
}

}  // namespace
}  // namespace lockstep::testing
