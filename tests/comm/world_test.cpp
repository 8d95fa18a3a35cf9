// How a World starts and ends, seen from outside its processes.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

const std::string no_thread_settings = "unset OMP_NUM_THREADS MKL_NUM_THREADS; ";

TEST(World, ALoneProcessIsAWorldOfOne) {
  const Outcome outcome = run("scenario describe");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("0: size=1 local_rank=0"));
  EXPECT_THAT(outcome.err, IsEmpty());
}

TEST(World, StartsUnderPlainMpirunWithoutNoise) {
  const Outcome outcome =
      run("'" LOCKSTEP_MPIRUN "' --allow-run-as-root --oversubscribe -n 3 scenario sum");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(occurrences(outcome.out, "sum=18 "), 3);
  EXPECT_THAT(outcome.err, IsEmpty());
}

TEST(World, JoinsTheProgramsOwnMpi) {
  const Outcome outcome = run("lockstep run -n 2 own_mpi multiple");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 2);
}

TEST(World, RefusesSingleThreadedMpiWithTheRemedy) {
  const Outcome outcome = run("lockstep run -n 2 own_mpi single");
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("got MPI_THREAD_SINGLE"), HasSubstr("MPI_Init_thread(")));
}

TEST(World, RanksThatMayUseAnyCoreShareThem) {
  const int cores = std::stoi(run(no_thread_settings + "nproc").out);
  // On at most two cores, whatever the machine has.
  const std::string confined = fmt::format(
      "{}taskset -c \"$(taskset -cp $$ | grep -oE '[0-9]+' | sed -n 2,3p | paste -sd,)\" "
      "'" LOCKSTEP_MPIRUN "' --allow-run-as-root --oversubscribe --bind-to none ",
      no_thread_settings);
  EXPECT_THAT(run(confined + "-n 1 scenario describe").out,
              HasSubstr(fmt::format("threads={} ", std::min(cores, 2))));
  EXPECT_EQ(occurrences(run(confined + "-n 2 scenario describe").out, "threads=1 "), 2);
  EXPECT_EQ(occurrences(run(confined + "-n 4 scenario describe").out, "threads=1 "), 4);
}

TEST(World, KeepsTheThreadCountThatTheUserChose) {
  const auto count = [](const std::string& command, std::string_view part) {
    return occurrences(run(no_thread_settings + command).out, part);
  };
  EXPECT_EQ(count("OMP_NUM_THREADS=3 lockstep run -n 2 scenario describe", "threads=3 "), 2);
  EXPECT_EQ(count("lockstep run -n 2 scenario option-of-3-threads", "threads=3 "), 2);
  EXPECT_EQ(count("lockstep run -n 2 scenario sets-7-threads", "threads=7 "), 2);
}

TEST(World, GradientsOutliveItAndAnotherMayFollow) {
  const Outcome outcome = run("lockstep run -n 2 scenario outlives-world");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(occurrences(outcome.out, "gradient=3 "), 2);
  EXPECT_EQ(occurrences(outcome.out, "after its World was destroyed"), 2);
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 2);
}

TEST(World, ATimeoutNamesTheMissingRankAndBreaksTheGroup) {
  const Outcome outcome = run("LOCKSTEP_TIMEOUT=3 lockstep run -n 2 scenario rank-1-is-slow");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("waited 3 s for rank 1"), HasSubstr("failed earlier")));
  EXPECT_THAT(run("LOCKSTEP_TIMEOUT=soon scenario describe").err, HasSubstr("got 'soon'"));
}

TEST(SharedMemory, DockersSmallDevShmIsNoObstacle) {
  if (run(with_small_shm() + "true").status != 0) GTEST_SKIP() << "needs mount namespaces";
  const Outcome outcome = run(with_small_shm() + "lockstep run -n 2 scenario large-model");
  EXPECT_EQ(occurrences(outcome.out, "gradient=0.5"), 2);
  EXPECT_THAT(outcome.err, IsEmpty());
}

TEST(SharedMemory, WithoutItMpiTakesOverAndSaysSoOnce) {
  const Outcome outcome = run("lockstep run -n 2 own_mpi small-files");
  EXPECT_EQ(occurrences(outcome.out, "gradient=0.5"), 2) << outcome.err;
  EXPECT_EQ(occurrences(outcome.err, "could not share"), 1);
}

}  // namespace
}  // namespace lockstep::testing
