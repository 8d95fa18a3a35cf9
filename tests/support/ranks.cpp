#include "tests/support/ranks.h"

#include <cstdlib>
#include <iostream>

#include <ATen/ATen.h>
#include <rapidcheck.h>

#include "comm/src/collectives/group_impl.h"

namespace lockstep::testing {
namespace {

const World* the_world = nullptr;

/// Ranks other than the first speak only of failures.
class FailurePrinter final : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& test) override { test_ = test.name(); }
  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (result.failed()) std::cerr << "rank " << rank() << ", " << test_ << ": " << result << '\n';
  }
  std::string test_;
};

std::vector<std::int64_t> of_all_ranks(std::int64_t value) {
  const detail::Bootstrap aside =
      detail::GroupAccess::state(world()).bootstrap().subgroup("tests", [](int) { return true; });
  return aside.all_gather(value);
}

}  // namespace

const World& world() {
  return *the_world;
}

std::string stderr_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  try {
    action();
  } catch (...) {
    ::testing::internal::GetCapturedStderr();
    throw;
  }
  return ::testing::internal::GetCapturedStderr();
}

void expect_notice(const std::function<void()>& action, const std::string& words) {
  const std::string printed = stderr_of(action);
  if (rank() == 0 && !words.empty()) {
    EXPECT_THAT(printed, HasSubstr(words));
  } else {
    EXPECT_EQ(printed, "");
  }
}

int draw(int low, int high) {
  return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
}

::testing::AssertionResult same(const at::Tensor& actual, const at::Tensor& expected, double atol,
                                double rtol) {
  if (!actual.defined() && !expected.defined()) return ::testing::AssertionSuccess();
  if (!actual.defined() || !expected.defined()) {
    return ::testing::AssertionFailure()
           << (actual.defined() ? "expected no tensor" : "got no tensor");
  }
  if (actual.scalar_type() != expected.scalar_type() || actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure()
           << "got " << actual.scalar_type() << actual.sizes() << ", expected "
           << expected.scalar_type() << expected.sizes();
  }
  const at::Tensor got = actual.detach().cpu().reshape(-1);
  const at::Tensor wanted = expected.detach().cpu().reshape(-1);
  const at::ScalarType wide = got.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor close = at::isIntegralType(got.scalar_type(), /*includeBool=*/true)
                               ? got.to(at::kLong).eq(wanted.to(at::kLong))
                               : at::isclose(got.to(wide), wanted.to(wide), rtol, atol, true);
  if (close.all().item<bool>()) return ::testing::AssertionSuccess();
  const auto first = close.logical_not().nonzero()[0].item<std::int64_t>();
  return ::testing::AssertionFailure()
         << "element " << first << " of " << actual.sizes() << " is " << got[first].item()
         << ", expected " << wanted[first].item() << ", a difference of "
         << (got[first].to(wide) - wanted[first].to(wide)).abs().item();
}

::testing::AssertionResult identical_on_all_ranks(const at::Tensor& tensor) {
  const at::Tensor values = tensor.defined() ? tensor.detach().cpu().contiguous() : at::empty({0});
  const auto hash = static_cast<std::int64_t>(std::hash<std::string_view>{}(
      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()}));
  if (std::ranges::count(of_all_ranks(hash), hash) == ranks()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "the ranks hold different bits";
}

::testing::AssertionResult on_all_ranks(const ::testing::AssertionResult& result) {
  const bool everywhere = std::ranges::min(of_all_ranks(result ? 1 : 0)) == 1;
  if (everywhere || !result) return result;
  return ::testing::AssertionFailure() << "it failed on another rank";
}

}  // namespace lockstep::testing

int main(int argc, char** argv) {
  using namespace lockstep::testing;
  // Every rank has to draw the same cases.
  setenv("RC_PARAMS", "seed=1 max_success=100", /*overwrite=*/0);
  // Tests also run on busy machines, where a spinning rank keeps the others from their turn.
  setenv("OMPI_MCA_mpi_yield_when_idle", "1", /*overwrite=*/0);
  ::testing::InitGoogleMock(&argc, argv);
  if (!enter_test_path()) {
    std::cerr << "skipped: the path '" << test_path() << "' needs a GPU and a CUDA build\n";
    return kSkipped;
  }
  const lockstep::World everyone({.timeout = std::chrono::seconds(60)});
  the_world = &everyone;
  if (rank() != 0) {
    auto& listeners = ::testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    delete listeners.Release(listeners.default_xml_generator());
    listeners.Append(new FailurePrinter);
  }
  const int status = RUN_ALL_TESTS();
  the_world = nullptr;
  return status;
}
