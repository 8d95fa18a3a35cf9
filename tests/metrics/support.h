#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <ATen/ATen.h>

#include "tests/support/ranks.h"

namespace lockstep::testing {

using ::testing::DoubleEq;
using ::testing::DoubleNear;
using ::testing::IsNan;

/// On `device()`.
at::Tensor longs(const std::vector<std::int64_t>& values);
at::Tensor floats(const std::vector<float>& values);

/// Whether this rank takes item `index` when items are dealt out in turn.
inline bool is_mine(std::int64_t index) {
  return index % ranks() == rank();
}

/// The elements of `all` that `is_mine`.
at::Tensor my_share(const at::Tensor& all);

/// How many collectives `action` makes, counted by the check that each starts with.
int collectives_in(const std::function<void()>& action);

/// For tests that provoke errors, after which the group must still work.
class UsableAfterwards : public ::testing::Test {
  void TearDown() override { EXPECT_EQ(world().all_reduce(1), ranks()) << "the group is unusable"; }
};

/// What `compute(world())` throws after `update` ran on the last rank alone.
template <class AnyMetric, class Update>
std::string error_at_compute(AnyMetric metric, Update update) {
  if (is_last()) update(metric);
  return error_of([&] { std::ignore = metric.compute(world()); });
}

}  // namespace lockstep::testing
