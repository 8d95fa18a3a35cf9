// A World under launchers other than ours, and in processes that only look like ranks.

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

const std::string on_the_cpu = "export CUDA_VISIBLE_DEVICES=; ";
const std::string at_a_free_port =
    on_the_cpu +
    "export MASTER_ADDR=127.0.0.1 MASTER_PORT=$(lockstep run -n 1 printenv MASTER_PORT); ";

/// Starts each rank as a shell would, with nothing to watch over them. Prints their statuses.
Outcome by_hand(int ranks, const std::string& program, const std::string& then = "") {
  return run_leaving_nothing(fmt::format(
      "{}for rank in $(seq 0 {}); do WORLD_SIZE={} RANK=$rank {} & ranks+=($!); done; {}\n"
      "for rank in ${{ranks[@]}}; do wait $rank 2>/dev/null; echo status=$?; done",
      at_a_free_port, ranks - 1, ranks, program, then));
}

TEST(ByHand, RanksMeetWithoutNoiseAndAgain) {
  const Outcome outcome = by_hand(2, "scenario outlives-world");
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 2);
  EXPECT_EQ(occurrences(outcome.out, "status=0"), 2);
  EXPECT_THAT(outcome.err, Not(HasSubstr("c10d")));
}

TEST(ByHand, TheStoreListensOnLoopbackAlone) {
  const Outcome outcome =
      by_hand(2, "faulty trains-for-ever",
              "until found=$(grep -h \":$(printf %04X $MASTER_PORT) 0*:0000 0A\" /proc/net/tcp*); "
              "do sleep 0.1; done; echo \"$found\"; kill ${ranks[@]}");
  EXPECT_THAT(outcome.out,
              ContainsRegex("^(training\n)? *[0-9]+: 0100007F:[^\n]*\n(training|status)"));
}

TEST(ByHand, AKilledRankIsNamedByTheOthers) {
  const Outcome outcome = by_hand(3, "faulty is-killed");
  EXPECT_EQ(outcome.out, "status=1\nstatus=1\nstatus=137\n");
  EXPECT_THAT(outcome.err,
              ContainsRegex("rank 2, on [^,]+, has ended while rank [01] waits in all_reduce at "
                            "faulty.cpp:[0-9]+; it was last seen in barrier \"before the fault\""));
}

TEST(ByHand, AFrozenRankIsNamedEvenIfItHoldsTheStore) {
  const Outcome outcome = by_hand(3, "LOCKSTEP_TIMEOUT=3 faulty first-freezes",
                                  "while kill -0 ${ranks[1]} || kill -0 ${ranks[2]}; do sleep 0.1; "
                                  "done 2>/dev/null; kill -KILL ${ranks[0]}");
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("waited 3 s for rank 0."), HasSubstr("ranks 1-2 wait in barrier")));
}

TEST(ByHand, AJobThatFailedDoesNotEndWithStatusZero) {
  EXPECT_THAT(by_hand(2, "scenario catches-an-early-exit").out, HasSubstr("status=1\nstatus=1\n"));
  EXPECT_EQ(by_hand(2, "faulty returns-3").out, "status=1\nstatus=3\n");
}

TEST(ByHand, ALoneProcessIsToldAtOnceAndGivesUp) {
  // Rank 0 serves the store, and rank 1 finds none.
  const Outcome outcome = run_leaving_nothing(
      fmt::format("for rank in 0 1; do ({}WORLD_SIZE=2 RANK=$rank LOCKSTEP_TIMEOUT=1 scenario sum; "
                  "echo status=$?) & done; wait",
                  at_a_free_port));
  EXPECT_EQ(outcome.out, "status=1\nstatus=1\n");
  for (const char* rank : {"rank 0", "rank 1"}) {
    for (const char* time : {"2", "10"}) {
      EXPECT_THAT(outcome.err,
                  ContainsRegex(fmt::format("{}, in World at [^ ]+ waited {} s[^\n]+may be alone. "
                                            "Start it with `lockstep run -n 2 PROGRAM`",
                                            rank, time)));
    }
  }
}

TEST(GivenStore, JoinsRanksThatNoLauncherKnowsOf) {
  const ScratchFolder folder;
  const Outcome outcome =
      run(fmt::format("{}export STORE='{}/store'; PLACE=0 scenario given-store & PLACE=1 scenario "
                      "given-store && wait $!",
                      on_the_cpu, folder.path()));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 4);
}

TEST(Srun, TasksOfOneNodeMeetAndSeveralNodesNeedMpi) {
  const ScratchFolder folder;
  const std::string step =
      fmt::format("{}export TMPDIR='{}' SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2; ",
                  on_the_cpu, folder.path());
  const Outcome outcome =
      run(step +
          "SLURM_PROCID=0 scenario sum & SLURM_PROCID=1 scenario sum; wait; find $TMPDIR -type f");
  EXPECT_THAT(outcome.out, MatchesRegex("([01]: sum=6 \n){2}")) << outcome.err;
  EXPECT_THAT(run(step + "SLURM_PROCID=0 SLURM_STEP_NUM_NODES=2 scenario sum").err,
              HasSubstr("srun --mpi=pmix"));
  EXPECT_EQ(
      occurrences(
          run(step +
              "export RANK=16; SLURM_PROCID=0 scenario sum & SLURM_PROCID=1 scenario sum; wait")
              .out,
          "sum=6 "),
      2);
  EXPECT_THAT(run("SLURM_STEP_NUM_TASKS=1 PMI_SIZE=2 scenario sum").err,
              HasSubstr("PMI_SIZE=2 announces"));
  // A batch script's own shell is no step.
  EXPECT_THAT(run("SLURM_PROCID=0 SLURM_NTASKS=2 scenario describe").out, HasSubstr("size=1 "));
}

Outcome on_two(const std::string& scenario) {
  Outcome outcome = run_leaving_nothing(on_the_cpu + "lockstep run -n 2 scenario " + scenario);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 2) << outcome.out;
  return outcome;
}

TEST(Children, OneThatReturnsFromMainLeavesTheJobAlone) {
  const Outcome outcome = on_two("forks");
  EXPECT_THAT(outcome.out, HasSubstr("child=0 "));
  EXPECT_THAT(outcome.err, IsEmpty());
}

TEST(Children, OneThatCallsACollectiveIsRefused) {
  for (const char* scenario : {"forks-and-sums", "forks-and-starts-a-sum"}) {
    const Outcome outcome = on_two(scenario);
    EXPECT_THAT(outcome.out, HasSubstr("child=1 "));
    EXPECT_THAT(outcome.err, HasSubstr("a forked child of the rank made the call"));
  }
}

TEST(Children, AnotherProgramIsAWorldOfOneOrAJobOfItsOwn) {
  EXPECT_THAT(on_two("runs-a-program").out, HasSubstr("0: size=1 "));
  EXPECT_EQ(occurrences(on_two("runs-a-job").out, "sum=18 "), 3);
}

TEST(Again, AWorldMayFollowOneThatThrew) {
  for (const char* scenario : {"again-after-bad-options", "again-after-an-exception"})
    EXPECT_EQ(occurrences(on_two(scenario).out, "caught "), 2);
}

TEST(Stopped, TheTimeThatAllRanksAreStoppedDoesNotCount) {
  // Rank 0 waits for rank 1, which is stopped for a moment longer.
  const Outcome outcome = by_hand(
      2, "LOCKSTEP_TIMEOUT=3 faulty trains-for-ever",
      "until grep -qs training /proc/$$/fd/1; do sleep 0.05; done; kill -STOP ${ranks[1]}; sleep "
      "0.3; kill -STOP ${ranks[0]}; sleep 4; "
      "kill -CONT ${ranks[0]}; sleep 0.2; kill -CONT ${ranks[1]}; sleep 0.5; kill ${ranks[@]}");
  EXPECT_EQ(outcome.out, "training\nstatus=143\nstatus=143\n") << outcome.err;
}

}  // namespace
}  // namespace lockstep::testing
