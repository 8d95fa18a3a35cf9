// Nested values come back whole, in order, and on the right device.

#include <map>
#include <unordered_map>

#include <lockstep/gather.h>

#include "tests/metrics/support.h"
#include "tests/support/gpu_counts.h"

namespace lockstep::testing {
namespace {

struct MaskedImage {
  std::string name;
  at::Tensor masks;
  at::Tensor classes;
  LOCKSTEP_FIELDS(name, masks, classes)
};

/// The masks are on the device, and the classes on the host.
MaskedImage image(std::int64_t id, std::int64_t objects) {
  return {
      "image " + std::to_string(id),
      at::arange(objects * 3 * (id + 1)).view({objects, 3, id + 1}).remainder(3).eq(0).to(device()),
      at::arange(objects) + 10 * id};
}

void expect_same(const MaskedImage& actual, const MaskedImage& expected) {
  EXPECT_EQ(actual.name, expected.name);
  EXPECT_TRUE(same(actual.masks, expected.masks));
  EXPECT_TRUE(same(actual.classes, expected.classes));
}

TEST(Padding, ThatIsNoCopyIsRefusedUnlessTheFirstIsWanted) {
  const std::vector<std::int64_t> ids{0, 1, 1};
  const auto error_for = [&](const auto& value) {
    return error_of([&] { std::ignore = gather_by_id(world(), ids, value); });
  };
  const auto refusal = HasSubstr("got the id 1 twice, with a different value. " +
                                 std::to_string(3 * ranks() - 2) + " of");
  EXPECT_THAT(error_for(floats({5, 6, 7})), refusal);
  EXPECT_THAT(error_for(std::vector{5, 6, 7}), refusal);
  EXPECT_THAT(error_for(std::vector<std::string>{"a", "b", "c"}), refusal);
  EXPECT_EQ(gather_by_id(world(), ids, floats({NAN, 6, 6.00001})).numel(), 2);
  EXPECT_THAT(gather_by_id(world(), ids, std::vector{5, 6, 7}, {.keep_first = true}),
              ElementsAre(5, 6));
}

struct Tree {
  std::vector<Tree> children;
  LOCKSTEP_FIELDS(children)
};

TEST(Gather, RefusesATreeBeforeItOverflowsTheStack) {
  const auto chain = [](int depth) {
    Tree root;
    for (Tree* node = &root; depth > 1; --depth) node = &node->children.emplace_back();
    return root;
  };
  EXPECT_EQ(gather_by_rank(world(), chain(2000)).size(), ranks());
  EXPECT_THAT(
      error_of([&] { std::ignore = gather_by_rank(world(), chain(is_last() ? 10'000 : 1)); }),
      AllOf(HasSubstr(last_rank()), HasSubstr("at most 4096 levels")));
}

TEST(Padding, LeavesRaggedRecordsWholeAndInOrder) {
  const std::array<std::int64_t, 3> objects{3, 0, 2};
  std::vector<std::int64_t> ids;
  std::vector<MaskedImage> own;
  const int padded = (3 + ranks() - 1) / ranks() * ranks();
  for (int slot = rank(); slot < padded; slot += ranks()) {
    ids.push_back(slot % 3);
    own.push_back(image(slot % 3, objects[slot % 3]));
  }
  const std::vector<MaskedImage> all = gather_by_id(world(), ids, own);
  ASSERT_EQ(all.size(), 3);
  for (int id = 0; id < 3; ++id) {
    expect_same(all[id], image(id, objects[id]));
    EXPECT_EQ(all[id].masks.device(), device());
    EXPECT_TRUE(all[id].classes.is_cpu());
  }
}

TEST(Gather, OrdersRowsAndItemsByIdsOf64Bits) {
  const at::Tensor ids = my_share(longs({(1LL << 60) + 1, 7, 1LL << 60, -3, 7}));
  const at::Tensor host = ids.cpu().contiguous();
  const std::vector numbers(host.data_ptr<std::int64_t>(),
                            host.data_ptr<std::int64_t>() + host.numel());
  const auto [rows, items] =
      gather_by_id(world(), ids, std::pair(at::stack({ids, -ids}, 1), numbers));
  const std::vector<std::int64_t> sorted{-3, 7, 1LL << 60, (1LL << 60) + 1};
  EXPECT_EQ(items, sorted);
  EXPECT_TRUE(same(rows, at::stack({longs(sorted), -longs(sorted)}, 1)));
}

TEST(Gather, KeepsTheLowestRanksCopyOfAnId) {
  EXPECT_THAT(gather_by_id(world(), {4, 4}, std::vector{rank(), 9}, {.keep_first = true}),
              ElementsAre(0));
}

TEST(Gather, ByIdAllowsATensorThatNoRankDefines) {
  const auto [used, unused] =
      gather_by_id(world(), {-rank()}, std::pair(longs({-rank()}), at::Tensor()));
  EXPECT_TRUE(same(used, at::arange(1 - ranks(), 1)));
  EXPECT_FALSE(unused.defined());
}

TEST(Gather, StacksTensorsWithoutDimensions) {
  LOCKSTEP_NEEDS_RANKS(== 2);
  EXPECT_TRUE(same(gather_concatenated(world(), floats({1, 6})[rank()]), floats({1, 6})));
}

TEST(Gather, ReadsValuesAndNotMemory) {
  const auto layouts = [](int of) {
    const at::Tensor matrix = (at::arange(1, 5) + 4 * of).view({2, 2}).to(device());
    const at::Tensor block = (at::arange(24.0) + of).view({1, 2, 3, 4}).to(device());
    const at::Tensor waves = at::complex(block.cpu(), block.cpu()).to(device());
    return std::array{matrix.select(1, 1),
                      matrix.t(),
                      matrix[0].expand({3, 2}),
                      block.contiguous(at::MemoryFormat::ChannelsLast),
                      waves.conj(),
                      matrix[0].slice(0, 1, 2, 5)};
  };
  const auto all = gather_concatenated(world(), layouts(rank()));
  for (std::size_t i = 0; i < all.size(); ++i) {
    std::vector<at::Tensor> parts(ranks());
    for (int other = 0; other < ranks(); ++other) parts[other] = layouts(other)[i].cpu();
    EXPECT_TRUE(same(all[i], at::cat(parts))) << "layout " << i;
  }
  EXPECT_TRUE(same(all[0], at::arange(1, 2 * ranks() + 1) * 2));
}

TEST(Gather, MixesDtypesOfAnyWidth) {
  const auto leaves = [](int of) {
    std::vector<at::Tensor> tensors;
    for (const auto dtype : {at::kBool, at::kDouble, at::kByte, at::kHalf, at::kComplexDouble,
                             at::kBFloat16, at::kInt}) {
      for (const at::Device place : {at::Device(at::kCPU), device()}) {
        tensors.push_back(at::arange(of + 3).to(dtype).to(place));
      }
    }
    return std::tuple(tensors);
  };
  const auto all = gather_by_rank(world(), leaves(rank()));
  ASSERT_EQ(all.size(), ranks());
  for (int other = 0; other < ranks(); ++other) {
    const auto [expected] = leaves(other);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(same(std::get<0>(all[other])[i], expected[i]));
      EXPECT_EQ(std::get<0>(all[other])[i].device(), expected[i].device());
    }
  }
}

TEST(Gather, NeedsNoShapeOrDtypeFromARankWithNothing) {
  LOCKSTEP_NEEDS_RANKS(>= 3);
  for (const at::Tensor& nothing : {at::Tensor(), at::empty({0})}) {
    const at::Tensor own = rank() == 0   ? longs({1, 2, 3, 4}).view({2, 2})
                           : rank() == 2 ? longs({5, 6}).view({1, 2})
                                         : nothing;
    const at::Tensor all = gather_concatenated(world(), own);
    EXPECT_TRUE(same(all, at::arange(1, 7).view({3, 2})));
    EXPECT_EQ(all.device(), device());
  }
}

TEST(Gather, TakesEmptyContainersForNothing) {
  using Batch =
      std::tuple<std::map<std::string, at::Tensor>, std::optional<MaskedImage>, std::vector<bool>>;
  const Batch full{{{"x", floats({1, 2})}}, image(1, 2), {true, false}};
  const auto [map, optional, flags] = gather_concatenated(world(), is_last() ? full : Batch());
  EXPECT_TRUE(same(map.at("x"), floats({1, 2})));
  expect_same(optional.value(), image(1, 2));
  EXPECT_THAT(flags, ElementsAre(true, false));
  EXPECT_FALSE(gather_concatenated(world(), at::Tensor()).defined());
  EXPECT_FALSE(gather_concatenated(world(), std::optional<MaskedImage>()));
}

TEST(Gather, MatchesMapsByKey) {
  LOCKSTEP_NEEDS_RANKS(== 2);
  using Scores = std::unordered_map<std::string, at::Tensor>;
  const Scores own = rank() == 0 ? Scores{{"loss", floats({1})}, {"acc", floats({10})}}
                                 : Scores{{"acc", floats({30})}, {"loss", floats({3})}};
  const Scores all = gather_concatenated(world(), own);
  EXPECT_EQ(all.at("loss").mean().item<float>(), 2);
  EXPECT_EQ(all.at("acc").mean().item<float>(), 20);
}

TEST(Gather, GivesEachRanksNumbersStringsAndContainers) {
  enum class Split : std::uint8_t { train, test };
  const auto value = [](int of) {
    return std::tuple(
        of * 0.5, std::string(of, '\0') + "é", of % 2 == 0 ? Split::train : Split::test,
        std::map<int, std::vector<std::string>>{{-10, {}}, {2, {"a", std::to_string(of)}}},
        of == 1 ? std::nullopt : std::optional(std::vector<std::vector<short>>(of, {1, 2})));
  };
  const auto all = gather_by_rank(world(), value(rank()));
  const std::vector<int> numbers = gather_by_rank(world(), rank() * 3);
  ASSERT_EQ(all.size(), ranks());
  for (int other = 0; other < ranks(); ++other) {
    EXPECT_TRUE(all[other] == value(other));
    EXPECT_EQ(numbers.at(other), other * 3);
  }
}

TEST(Gather, PadsOnRequest) {
  const at::Tensor own =
      at::full({2, rank() + 1, ranks() - rank()}, rank(), at::kLong).to(device());
  const at::Tensor expected = at::full({2 * ranks(), ranks(), ranks()}, -100, at::kLong);
  for (int other = 0; other < ranks(); ++other) {
    expected.narrow(0, 2 * other, 2)
        .narrow(1, 0, other + 1)
        .narrow(2, 0, ranks() - other)
        .fill_(other);
  }
  EXPECT_TRUE(same(gather_concatenated(world(), own, {.pad_value = -100}), expected));
}

TEST(Gather, ToOneRankAndToTheHost) {
  const std::vector<MaskedImage> all =
      gather_by_rank(world(), image(rank(), 2), {.root = ranks() - 1, .to_host = true});
  ASSERT_EQ(all.size(), is_last() ? ranks() : 0);
  for (int other = 0; other < std::ssize(all); ++other) {
    expect_same(all[other], image(other, 2));
    EXPECT_TRUE(all[other].masks.is_cpu());
  }
}

TEST(Gather, LeavesAutogradAndItsInputBehind) {
  const at::Tensor own = floats({1, 2}).requires_grad_();
  const at::Tensor copy = gather_by_rank(world(), own)[rank()];
  EXPECT_FALSE(copy.requires_grad());
  copy.zero_();
  EXPECT_TRUE(same(own, floats({1, 2})));
}

TEST(Gather, CostsTheSameCollectivesAndWaitsForAnyNumberOfRecords) {
  const auto cost = [](int records) {
    const std::vector own(records, image(0, 2));
    const std::int64_t waits = host_synchronisations();
    const int collectives = collectives_in([&] {
      EXPECT_EQ(gather_concatenated(world(), own, {.to_host = true}).size(), records * ranks());
    });
    return std::pair(collectives, host_synchronisations() - waits);
  };
  EXPECT_GT(cost(1).first, 0);
  EXPECT_EQ(cost(1), cost(500));
}

}  // namespace
}  // namespace lockstep::testing
