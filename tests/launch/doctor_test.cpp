// `lockstep doctor` where it moves no GPU data. tests/gpu has the rest.

#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

TEST(Doctor, WithNoGpuChecksTheHostPath) {
  const Outcome outcome = run("CUDA_VISIBLE_DEVICES= lockstep doctor --json");
  EXPECT_EQ(outcome.status, 0) << outcome.out;
  const nlohmann::json report = outcome.json();
  EXPECT_EQ(report.at("ok"), true);
  EXPECT_EQ(report.at("gpus").size(), 0);
  ASSERT_EQ(report.at("checks").size(), 1);
  EXPECT_EQ(report.at("checks")[0].at("name"), "host");
  EXPECT_THAT(outcome.out, AllOf(ContainsRegex("MPI +Open MPI v"), ContainsRegex("LibTorch +2\\."),
                                 HasSubstr("/dev/shm")));
}

TEST(Doctor, SaysSoIfItsFindingsCannotBeWritten) {
  const ScratchFolder home;
  EXPECT_THAT(
      run(with_mock_gpus("wedged", home.path()) + "lockstep doctor --deadline 1 >/dev/full").err,
      HasSubstr("cannot write the findings"));
}

TEST(Doctor, AWedgedDriverCannotHangIt) {
  const ScratchFolder home;
  const Outcome outcome =
      run(with_mock_gpus("wedged", home.path()) + "lockstep doctor --json --deadline 1");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, ContainsRegex("FAIL +driver +NVML hung"));
}

}  // namespace
}  // namespace lockstep::testing
