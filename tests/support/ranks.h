#pragma once

#include <functional>
#include <string>

#include <ATen/core/Tensor.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <lockstep/world.h>

#include "tests/support/paths.h"

// For tests that every rank of a real job runs. Prefer EXPECT to ASSERT in them: a rank that leaves
// a test early makes different calls from the rest.

namespace lockstep::testing {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

const World& world();
inline int rank() {
  return world().rank();
}
inline int ranks() {
  return world().size();
}
inline at::Device device() {
  return world().device();
}

inline bool is_last() {
  return rank() == ranks() - 1;
}
/// "rank 3", for the last.
inline std::string last_rank() {
  return "rank " + std::to_string(ranks() - 1);
}

/// Within a property: from `low` to `high`, whatever the size that RapidCheck has reached.
int draw(int low, int high);

/// Equal in dtype and shape, and in value within `atol + rtol * |expected|`. NaN equals NaN, and an
/// undefined tensor equals another. Devices are not compared.
::testing::AssertionResult same(const at::Tensor& actual, const at::Tensor& expected,
                                double atol = 0, double rtol = 0);

/// Collective, by the bootstrap alone. Whether every rank holds the same bits.
::testing::AssertionResult identical_on_all_ranks(const at::Tensor& tensor);

/// Collective, by the bootstrap alone. Succeeds only if it did on every rank, so that all ranks
/// shrink a failing property alike.
::testing::AssertionResult on_all_ranks(const ::testing::AssertionResult& result);

/// The message of the `Thrown` that `action` throws, or "nothing was thrown".
template <class Thrown = Error>
std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Thrown& error) {
    return error.what();
  }
  return "nothing was thrown";
}

/// What `action` prints on standard error.
std::string stderr_of(const std::function<void()>& action);

/// Expects rank 0 alone to print a message with these words; for no words, no rank to print any.
void expect_notice(const std::function<void()>& action, const std::string& words);

}  // namespace lockstep::testing

/// For a case that is stated for one world size, or for a range of them.
// NOLINTBEGIN(bugprone-macro-parentheses): the condition is the right half of a comparison.
#define LOCKSTEP_NEEDS_RANKS(condition) \
  if (!(::lockstep::testing::ranks() condition)) GTEST_SKIP() << "needs ranks " #condition
// NOLINTEND(bugprone-macro-parentheses)

/// Asserts, in a property, that an `AssertionResult` succeeded on every rank.
#define LOCKSTEP_PROPERTY(check)                                               \
  if (const auto verdict = ::lockstep::testing::on_all_ranks(check); !verdict) \
  RC_FAIL(std::string(#check ": ") + verdict.message())
