// A fault ends the job, names its culprit in a few lines, and leaves nothing behind.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::MatchesRegex;
using ::testing::Not;

/// The parameter is the number of ranks.
class Fault : public ::testing::TestWithParam<int> {
 protected:
  /// The deadline is far below the default timeout, so a job that waits for that fails the test.
  static Outcome fail(const std::string& program, const std::string& flags = "") {
    Outcome outcome = run_leaving_nothing(
        fmt::format("CUDA_VISIBLE_DEVICES= lockstep run -n {} {} {}", GetParam(), flags, program));
    EXPECT_NE(outcome.status, 0);
    return outcome;
  }

  static std::string culprit() { return fmt::format("rank {}", GetParam() - 1); }
  static std::string others() {
    return GetParam() == 2 ? "rank 0" : fmt::format("ranks 0-{}", GetParam() - 2);
  }
  static std::string others_wait() { return others() + (GetParam() == 2 ? " waits" : " wait"); }
};

INSTANTIATE_TEST_SUITE_P(Ranks, Fault, ::testing::Values(2, 3, 4),
                         ::testing::PrintToStringParamName());

TEST_P(Fault, ASkippedCallShowsBothSidesOnce) {
  EXPECT_THAT(
      fail("faulty skips-a-call").err,
      MatchesRegex("lockstep: ranks made different calls:\n  " + others() +
                   ": barrier \"loaded\" at faulty.cpp:[0-9]+\n  " + culprit() +
                   ": all_reduce.sum. \"loss\" of float32.2. at faulty.cpp:[0-9]+\n[^\n]+\n"));
}

TEST_P(Fault, RanksThatWaitInDifferentGroupsSayWhoWaitsWhere) {
  std::string lines;
  for (int rank = 0; rank < GetParam(); ++rank) {
    lines +=
        fmt::format("  rank {0} waits in barrier \"pair {0}\" at faulty.cpp:[0-9]+, for rank {1}\n",
                    rank, (rank + 1) % GetParam());
  }
  EXPECT_THAT(fail("faulty waits-in-a-ring").err,
              MatchesRegex("lockstep: ranks wait for each other in different groups:\n" + lines +
                           "[^\n]+\n"));
}

TEST_P(Fault, RanksThatAllReceiveAreNamed) {
  for (const char* program : {"faulty all-receive", "faulty all-receive-in-the-background"}) {
    EXPECT_THAT(
        fail(program).err,
        AllOf(ContainsRegex("rank 0 waits in recv from rank 1 at faulty.cpp:[0-9]+, for rank 1"),
              HasSubstr(culprit() + " waits in recv from rank 0"),
              HasSubstr("a recv for its send")));
  }
  EXPECT_THAT(fail("faulty sends-to-nobody").err,
              HasSubstr(culprit() + " finished while rank 0 waits in send"));
}

TEST_P(Fault, AnExceptionIsTheOnlyThingSaid) {
  EXPECT_EQ(fail("faulty throws").err, "lockstep: " + culprit() + " failed: the disk is on fire\n");
}

TEST_P(Fault, ARankThatFinishesEarlyIsNamedAndItsStatusKept) {
  const auto message = MatchesRegex("lockstep: " + culprit() + " finished while " + others_wait() +
                                    " in all_reduce[^\n]* at faulty.cpp:[0-9]+[^\n]+\n");
  EXPECT_THAT(fail("faulty returns-0").err, message);
  const Outcome three = fail("faulty returns-3");
  EXPECT_THAT(three.err, message);
  EXPECT_EQ(three.status, 3);
}

TEST_P(Fault, ARankThatLeavesASmallerGroupIsNamed) {
  EXPECT_THAT(fail("faulty leaves-a-smaller-group").err,
              MatchesRegex("lockstep: " + culprit() +
                           " finished while [^\n]+ in all_reduce at faulty.cpp:[0-9]+[^\n]+\n"));
}

TEST_P(Fault, AKilledRankIsNamedWithItsHostAndAHintAboutMemory) {
  const Outcome outcome = fail("faulty is-killed");
  EXPECT_EQ(outcome.status, 128 + 9);
  EXPECT_THAT(outcome.err, MatchesRegex("lockstep: " + culprit() + ", on " + host_name() +
                                        ", was killed by SIGKILL[^\n]+out of memory[^\n]+\n"));
}

TEST_P(Fault, AFrozenRankGetsAWarningAndThenAnError) {
  const std::string picture =
      "  " + others_wait() + " in all_reduce at faulty.cpp:[0-9]+\n  " + culprit() +
      ", on [^,]+, is missing; it was last seen in barrier \"before the fault\" at "
      "faulty.cpp:[0-9]+\n";
  EXPECT_THAT(
      fail("faulty freezes", "--timeout 4").err,
      MatchesRegex("lockstep: still waiting after [23] s:\n" + picture + "[^\n]+\n" +
                   "lockstep: rank [0-9], in all_reduce at faulty.cpp:[0-9]+: waited 4 s for " +
                   culprit() + ".\n" + picture + "[^\n]+\n"));
}

Outcome on_two_ranks(const std::string& rest) {
  return run_leaving_nothing("CUDA_VISIBLE_DEVICES= lockstep run -n 2 " + rest);
}

TEST(Faults, ExitCountsAsReturningFromMain) {
  EXPECT_THAT(on_two_ranks("faulty exits-0").err, HasSubstr("rank 1 finished while rank 0 waits"));
  const Outcome three = on_two_ranks("faulty exits-3");
  EXPECT_EQ(three.status, 3);
  EXPECT_EQ(three.err, "lockstep: rank 1, on " + host_name() + ", exited with status 3.\n");
  const Outcome together = on_two_ranks("faulty all-exit-0");
  EXPECT_EQ(together.status, 0) << together.err;
}

TEST(Faults, ACrashIsNamedByItsSignal) {
  const Outcome outcome = on_two_ranks("-x ASAN_OPTIONS=handle_segv=0 faulty crashes");
  EXPECT_EQ(outcome.status, 128 + 11);
  EXPECT_THAT(outcome.err, AllOf(ContainsRegex("rank 1, on [^,]+, was killed by SIGSEGV"),
                                 Not(HasSubstr("rank 0"))));
}

TEST(Faults, ARankThatEndsBeforeItsWorldIsNamed) {
  const Outcome outcome = on_two_ranks("sh -c '[ $RANK = 1 ] || exec faulty all-exit-0'");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("lockstep: rank 1 finished while rank 0 waits in World."));
}

TEST(Faults, ARankThatNeverMakesItsWorldRunsOutOfTime) {
  const Outcome outcome =
      on_two_ranks("--timeout 1 sh -c '[ $RANK = 1 ] && exec sleep 100; faulty all-exit-0'");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(
      outcome.err,
      ContainsRegex("rank 0, in World at faulty.cpp:[0-9]+: waited 10 s for the other ranks"));
}

TEST(Faults, ASlowRankIsAnErrorUnlessTheWaitIsDeclared) {
  EXPECT_THAT(on_two_ranks("--timeout 1 faulty is-slow").err, HasSubstr("waited 1 s for rank 1."));
  const Outcome declared = on_two_ranks("--timeout 1 faulty is-slow-as-declared");
  ASSERT_EQ(declared.status, 0) << declared.err;
  EXPECT_THAT(declared.err, IsEmpty());
  // Spinning would use all three seconds.
  EXPECT_LT(declared.json().at("cpu_seconds"), 0.5);
}

TEST(Faults, BackgroundWorkIsNotTakenForADeadlock) {
  const Outcome outcome =
      run("CUDA_VISIBLE_DEVICES= lockstep run -n 3 faulty crosses-with-background-work");
  EXPECT_EQ(occurrences(outcome.out, "sum=3\n"), 3) << outcome.err;
}

TEST(FailureEnded, ALoneProcessAnnouncesAWorldOfTwo) {
  for (const char* start : {"WORLD_SIZE=2 RANK=1 MASTER_ADDR=localhost", "PMI_SIZE=2 PMI_RANK=0",
                            "SLURM_STEP_NUM_TASKS=2", "lockstep run -n 1 env WORLD_SIZE=2"}) {
    const Outcome outcome = run_leaving_nothing(fmt::format("{} faulty all-exit-0", start));
    EXPECT_EQ(outcome.status, 1) << start;
    EXPECT_THAT(outcome.err,
                MatchesRegex("[^\n]+Start it with `lockstep run -n 2 PROGRAM`[^\n]+\n"))
        << start;
  }
}

}  // namespace
}  // namespace lockstep::testing
