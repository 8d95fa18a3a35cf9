// How ranks get their GPUs and their link, on mock GPUs.

#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

class GpuSetup : public ::testing::Test {
 protected:
  /// Under plain mpirun, so that it is the World that applies the plan.
  Outcome job(std::string_view gpus, const std::string& settings,
              const std::string& scenario = "sum") {
    return run(with_mock_gpus(gpus, home.path()) + settings +
               " '" LOCKSTEP_MPIRUN "' --allow-run-as-root --oversubscribe -n 2 gpu_scenario " +
               scenario);
  }

  ScratchFolder home;
};

using FailureEnded = GpuSetup;

TEST_F(FailureEnded, Two4090sNeedNcclVariablesToStart) {
  const Outcome outcome = job("4090,4090", "");
  EXPECT_EQ(occurrences(outcome.out, "sum=6 device=cuda"), 2) << outcome.err;
  EXPECT_EQ(occurrences(outcome.mock, "nccl_calls=4 "), 2);
  EXPECT_EQ(occurrences(outcome.out, "NCCL_P2P_DISABLE=1"), 2);
  EXPECT_THAT(outcome.err, IsEmpty());
}

TEST_F(GpuSetup, TheUsersSettingsWin) {
  EXPECT_EQ(occurrences(job("4090,4090", "NCCL_P2P_DISABLE=0").out, "NCCL_P2P_DISABLE=0"), 2);
  home.write(".nccl.conf", "# mine\nNCCL_P2P_LEVEL=SYS\n");
  EXPECT_THAT(job("4090,4090", "").out, AllOf(HasSubstr("sum=6"), Not(HasSubstr("P2P_DISABLE"))));
}

TEST_F(GpuSetup, ThePlanIsForTheVisibleCardsOnly) {
  const Outcome outcome = job("h100,4090,h100", "CUDA_VISIBLE_DEVICES=GPU-02,GPU-00000000");
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("sum=6"), Not(HasSubstr("P2P"))));
  EXPECT_THAT(outcome.mock, HasSubstr("nccl_calls"));
}

TEST_F(GpuSetup, MoreRanksThanGpusIsRefusedUnlessSharingIsAskedFor) {
  const Outcome refused = job("4090,4090", "CUDA_VISIBLE_DEVICES=1");
  EXPECT_EQ(refused.status, 1);
  EXPECT_EQ(occurrences(refused.err, "a GPU for each of this machine's 2 ranks, got 1"), 1);

  const Outcome shared =
      run(with_mock_gpus("4090", home.path()) + "lockstep run -n 2 --share-gpus gpu_scenario sum");
  EXPECT_EQ(occurrences(shared.out, "sum=6 device=cuda:0"), 2) << shared.err;
  EXPECT_THAT(shared.mock, Not(HasSubstr("nccl")));
}

TEST_F(GpuSetup, WithNoGpuItRunsOnTheCpuAndSaysSoOnce) {
  const Outcome outcome = job("0", "");
  EXPECT_EQ(occurrences(outcome.out, "device=cpu"), 2);
  EXPECT_EQ(outcome.err, "lockstep: found no GPU; running on the CPU.\n");
}

TEST_F(FailureEnded, WeightsAndInputAreOnDifferentDevices) {
  const Outcome outcome = job("4090,4090", "", "input-on-the-host");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("lockstep: rank 1 failed: Expected all tensors"));
  EXPECT_EQ(occurrences(outcome.err, "Expected all tensors"), 1);
}

TEST_F(GpuSetup, AnUnknownRungIsRefusedWithTheKnownOnes) {
  EXPECT_THAT(job("4090,4090", "LOCKSTEP_LINK=fast").err,
              AllOf(HasSubstr("got 'fast'"), HasSubstr("no-p2p")));
}

}  // namespace
}  // namespace lockstep::testing
