// Ranks that disagree, or pass something bad, all throw the same message and lose nothing.

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

at::Tensor ones(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
  return at::ones(shape, at::dtype(dtype).device(device()));
}

class Checks : public ::testing::Test {
  void TearDown() override { EXPECT_EQ(world().all_reduce(1), ranks()) << "the group is unusable"; }
};

class Mismatch : public Checks {
  void SetUp() override { LOCKSTEP_NEEDS_RANKS(> 1); }
};

TEST_F(Mismatch, OfOperationShowsEachSideAndItsLine) {
  const at::Tensor tensor = ones({2, 3});
  const int line = __LINE__;
  const std::string message = error_of<MismatchError>([&] {
    if (is_last()) return world().broadcast(tensor, 0);
    world().all_reduce(tensor);
  });
  EXPECT_EQ(message,
            fmt::format("lockstep: ranks made different calls:\n"
                        "  {}: all_reduce(sum) of float32[2, 3] at checks_test.cpp:{}\n"
                        "  rank {}: broadcast(root 0) of float32[2, 3] at checks_test.cpp:{}\n"
                        "Every rank of a group must make the same calls in the same order, "
                        "with the same shape, dtype and root.",
                        ranks() == 2 ? "rank 0" : fmt::format("ranks 0-{}", ranks() - 2), line + 3,
                        ranks() - 1, line + 2));
  EXPECT_TRUE(same(tensor, ones({2, 3})));
}

TEST_F(Mismatch, OfShapeEvenWithTheSameNumberOfElements) {
  for (const std::int64_t length : {3, 300'000}) {
    const at::Tensor tensor = is_last() ? ones({2, length}) : ones({length, 2});
    EXPECT_THAT(error_of<MismatchError>([&] { world().all_reduce(tensor); }),
                AllOf(HasSubstr(fmt::format("[2, {}]", length)),
                      HasSubstr(fmt::format("[{}, 2]", length))));
    EXPECT_TRUE(same(tensor, at::ones_like(tensor)));
  }
}

TEST_F(Mismatch, OfDtype) {
  const at::Tensor tensor = ones({4}, is_last() ? at::kInt : at::kFloat);
  EXPECT_THAT(error_of<MismatchError>([&] { std::ignore = world().all_gather(tensor); }),
              AllOf(HasSubstr("int32[4]"), HasSubstr("float32[4]")));
}

TEST_F(Mismatch, OfRoot) {
  EXPECT_THAT(error_of<MismatchError>([] { world().broadcast(ones({4}), is_last() ? 1 : 0); }),
              AllOf(HasSubstr("(root 0)"), HasSubstr("(root 1)")));
}

TEST_F(Mismatch, OfReduction) {
  EXPECT_THAT(error_of<MismatchError>(
                  [] { world().all_reduce(ones({4}), is_last() ? Reduce::max : Reduce::sum); }),
              AllOf(HasSubstr("(max)"), HasSubstr("(sum)")));
}

TEST_F(Mismatch, OfLabel) {
  EXPECT_THAT(error_of<MismatchError>([] { world().barrier(is_last() ? "saved" : "loaded"); }),
              AllOf(HasSubstr("barrier \"saved\""), HasSubstr("barrier \"loaded\"")));
}

TEST_F(Mismatch, OfDimensionsInARaggedGather) {
  const at::Tensor tensor = is_last() ? ones({2}) : ones({2, 2});
  EXPECT_THAT(error_of<MismatchError>([&] { std::ignore = world().all_gather_ragged(tensor); }),
              AllOf(HasSubstr("float32[*]"), HasSubstr("float32[*, *]")));
}

TEST_F(Mismatch, BetweenAnAsynchronousCallAndABlockingOne) {
  const auto calls = [] {
    is_last() ? world().all_reduce_async(ones({4})).wait() : world().barrier();
  };
  EXPECT_THAT(error_of<MismatchError>(calls), AllOf(HasSubstr("all_reduce"), HasSubstr("barrier")));
}

TEST_F(Checks, AnUndefinedTensorOnOneRankFailsOnAll) {
  const at::Tensor tensor = is_last() ? at::Tensor() : ones({2});
  const auto names_the_cause =
      AllOf(HasSubstr(fmt::format("rank {}, in ", ranks() - 1)), HasSubstr("got none"));
  EXPECT_THAT(error_of([&] { world().all_reduce(tensor); }), names_the_cause);
  EXPECT_THAT(error_of([&] { world().all_reduce_async(tensor).wait(); }), names_the_cause);
  EXPECT_THAT(error_of([&] { world().broadcast(tensor); }), names_the_cause);
  EXPECT_THAT(error_of([&] { std::ignore = world().all_gather_ragged(tensor); }), names_the_cause);
  EXPECT_THAT(error_of([&] { std::ignore = world().scatter(tensor, ranks() - 1); }),
              names_the_cause);
}

TEST_F(Checks, BadArgumentsAreNamedWithARemedy) {
  EXPECT_THAT(error_of([] { world().broadcast(ones({1}), ranks()); }),
              HasSubstr(fmt::format("expected a root from 0 to {}, got {}", ranks() - 1, ranks())));
  EXPECT_THAT(error_of([] { world().all_reduce(ones({1}, at::kLong), Reduce::mean); }),
              HasSubstr("the mean is not defined for int64"));
  EXPECT_THAT(error_of([] { world().all_reduce(ones({1}, at::kComplexFloat), Reduce::max); }),
              HasSubstr("the max is not defined for complex64"));
  EXPECT_THAT(error_of([] { world().all_reduce(ones({1}).expand({3})); }), HasSubstr("clone()"));
  EXPECT_THAT(error_of([] { world().all_reduce(at::ones({2}).to_sparse()); }),
              HasSubstr("to_dense()"));
  EXPECT_THAT(error_of([] { std::ignore = world().all_to_all(ones({7, 2})); }),
              HasSubstr(fmt::format("expected the shape [{}, ...]", ranks())));
  EXPECT_THAT(error_of([] { world().all_gather_into(ones({7, 2}), ones({2})); }),
              HasSubstr(fmt::format("expected room for float32[{}, 2]", ranks())));
}

}  // namespace
}  // namespace lockstep::testing
