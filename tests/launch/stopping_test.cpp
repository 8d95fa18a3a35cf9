// However a job under `lockstep run` ends, its ranks get their grace and nothing stays behind.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::MatchesRegex;

class Stopping : public ::testing::Test {
 protected:
  /// Starts two ranks that have a child each, in a session of its own, and runs `action` once they
  /// are up, with the launcher's id in $job. A rank runs `on_term` when it gets SIGTERM, and
  /// names SIGINT before that.
  Outcome interrupt(const std::string& action, const std::string& on_term,
                    const std::string& start = "lockstep run") const {
    const std::string rank = folder.write(
        "rank",
        fmt::format(
            "trap '{0}' TERM; trap 'echo SIGINT; {0}' INT; setsid sleep 100 & echo $$ >up$RANK\n"
            "until [ -e finish ]; do sleep 0.05 & wait $!; done",
            on_term));
    return run_leaving_nothing(
        fmt::format("cd '{}'; rm -f up* saved*; set -m; {} -n 2 bash '{}' & job=$!; set +m\n"
                    "until [ -s up0 -a -s up1 ]; do sleep 0.05; done; {}; wait $job 2>/dev/null",
                    folder.path(), start, rank, action));
  }

  [[nodiscard]] std::string saved() const {
    return run("cd '" + folder.path() + "'; echo saved*").out;
  }

  const std::string save = "sleep 0.$((RANK * 5)); touch saved$RANK; echo saved; exit 0";
  const ScratchFolder folder;
};

TEST_F(Stopping, RanksGetTheSignalAndTimeToSave) {
  // To the launcher alone, and to its process group, as a terminal or a scheduler sends them.
  for (const auto& [action, status] : {std::pair("kill -TERM $job", 143),
                                       {"kill -INT $job", 130},
                                       {"kill -TERM -$job", 143},
                                       {"kill -INT -$job", 130}}) {
    const Outcome outcome = interrupt(action, save);
    EXPECT_EQ(outcome.status, status) << action;
    EXPECT_EQ(occurrences(outcome.out, "saved\n"), 2) << action;
    EXPECT_EQ(occurrences(outcome.out, "SIGINT\n"), status == 130 ? 2 : 0) << action;
    EXPECT_THAT(outcome.err, MatchesRegex("lockstep: got SIG(TERM|INT); stopping the job.\n"))
        << action;
  }
}

TEST_F(Stopping, RanksThatIgnoreSigtermAreKilled) {
  EXPECT_EQ(interrupt("kill -TERM $job", "", "lockstep run --grace 0.5").status, 143);
}

TEST_F(Stopping, TheGracePeriodCanBeLengthened) {
  const Outcome outcome =
      interrupt("kill -TERM $job", "sleep 4; echo saved; exit 0", "lockstep run --grace 50");
  EXPECT_EQ(outcome.out, "saved\nsaved\n");
}

TEST_F(Stopping, AKilledLauncherTakesItsRanksWithItAfterTheirGrace) {
  EXPECT_EQ(interrupt("kill -KILL $job", "trap \"\" PIPE; " + save).status, 137);
  EXPECT_EQ(saved(), "saved0 saved1\n");
  EXPECT_EQ(interrupt("kill -KILL $job", "").status, 137);
}

TEST_F(Stopping, AHangUpEndsTheJobExceptUnderNohup) {
  EXPECT_NE(interrupt("kill -HUP -$job", save).status, 0);
  const Outcome outcome =
      interrupt("kill -HUP -$job; sleep 1; touch finish", save, "nohup lockstep run");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(Stopping, CtrlZStopsTheRanksAndFgResumesThem) {
  const Outcome outcome = interrupt(
      "kill -TSTP -$job; until [ $(cat /proc/{$job,$(cat up0),$(cat up1)}/stat | grep -c ') T') = "
      "3 ]; do sleep 0.05; done; "
      "echo stopped; touch finish; kill -CONT -$job",
      save);
  EXPECT_EQ(outcome.out, "stopped\n");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(Stopping, LockstepRanksEndWithoutNoise) {
  for (const char* signal : {"TERM", "KILL"}) {
    const Outcome outcome = run_leaving_nothing(fmt::format(
        "cd '{}'; rm -f out; CUDA_VISIBLE_DEVICES= lockstep run -n 2 faulty trains-for-ever >out "
        "&\n"
        "until grep -qs training out; do sleep 0.05; done; kill -{} $!; wait $! 2>/dev/null",
        folder.path(), signal));
    EXPECT_GT(outcome.status, 128);
    EXPECT_LE(occurrences(outcome.err, "\n"), 1) << outcome.err;
  }
}

TEST(Failing, TheFirstRankToFailIsNamedAndTakesAllTheChildrenWithIt) {
  const Outcome outcome = run_leaving_nothing(
      "lockstep run -n 2 sh -c 'setsid sleep 100 & [ $RANK = 1 ] && sleep 0.3 && exit 3; trap "
      "\"exit 5\" TERM; wait'");
  EXPECT_EQ(outcome.status, 3);
  EXPECT_EQ(outcome.err, "lockstep: rank 1, on " + host_name() + ", exited with status 3.\n");
}

TEST(Failing, AJobIsStartedAgainAsOftenAsAllowed) {
  const std::string fails_twice =
      " -n 2 sh -c '[ $RANK = 0 ] || { echo $TORCHELASTIC_RESTART_COUNT; exit $((2 - "
      "TORCHELASTIC_RESTART_COUNT)); }'";
  const Outcome enough = run_leaving_nothing("lockstep run --max-restarts 5" + fails_twice);
  EXPECT_EQ(enough.status, 0);
  EXPECT_EQ(enough.out, "0\n1\n2\n");
  EXPECT_THAT(enough.err, HasSubstr("starting the job again (2 of 5)"));
  EXPECT_EQ(run_leaving_nothing("lockstep run --max-restarts 1" + fails_twice).status, 1);
}

TEST_F(Stopping, AStoppedJobIsNotStartedAgain) {
  EXPECT_EQ(interrupt("kill -TERM $job", "exit 1", "lockstep run --max-restarts 3").status, 143);
}

}  // namespace
}  // namespace lockstep::testing
