// Jobs that are killed, or whose disk fills up. See doomed_training.cpp.

#include <array>
#include <future>
#include <random>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr std::string_view kJob =
    "env CUDA_VISIBLE_DEVICES= lockstep run -n 2 doomed_training_test";

struct Action {
  int rank;
  std::string_view name;
  /// How often the rank does it in two saves and their steps.
  unsigned count;
};
constexpr std::array<Action, 10> kActions{{{0, "rename", 2},
                                           {0, "write", 20},
                                           {0, "fsync", 12},
                                           {0, "unlink", 8},
                                           {1, "write", 12},
                                           {0, "step", 4},
                                           {1, "fsync", 2},
                                           {0, "mkdir", 2},
                                           {0, "rmdir", 2},
                                           {1, "step", 4}}};

/// More than 25 doomed jobs can take.
constexpr int kSteps = 160;

/// Kills a run 25 times, and then lets it finish.
void survive_kills(const std::string& folder, unsigned seed, std::string_view variables) {
  std::mt19937 random(seed);
  int furthest = 0;
  for (int kill = 0; kill < 25; ++kill) {
    const Action& action = kActions[kill % kActions.size()];
    const Outcome outcome =
        run(fmt::format("env {} {} {} {} {} {} {}", variables, kJob, folder, kSteps, action.rank,
                        action.name, random() % action.count));
    EXPECT_NE(outcome.status, 0);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr(fmt::format("killed at {}", action.name)),
                                   Not(HasSubstr("cannot use"))));
    constexpr std::string_view kResumed = "resumed from ";
    const std::size_t report = outcome.err.find(kResumed);
    ASSERT_NE(report, std::string::npos) << outcome.err;
    const int step = std::stoi(outcome.err.substr(report + kResumed.size()));
    EXPECT_GE(step, furthest);
    furthest = step;
  }
  EXPECT_GT(furthest, 10);
  const Outcome last = run(fmt::format("{} {} {}", kJob, folder, kSteps));
  EXPECT_EQ(last.status, 0) << last.err;
}

TEST(Crashes, FiftyKillsLeaveTheWeightsOfAnUninterruptedRun) {
  const ScratchFolder scratch;
  // Two runs at once, since a job spends most of its time in starting and ending.
  auto first = std::async(std::launch::async, survive_kills, scratch.path() + "/first", 1, "");
  auto second =
      std::async(std::launch::async, survive_kills, scratch.path() + "/second", 2, "BACKGROUND=1");
  EXPECT_EQ(run(fmt::format("{} {}/whole {}", kJob, scratch.path(), kSteps)).status, 0);
  first.get();
  second.get();

  for (const char* name : {"first", "second"}) {
    // Weights, optimizer state and random states, bit for bit.
    const Outcome difference = run(fmt::format(
        "cd {0} && diff -r whole/step-{2:08} {1}/step-{2:08}", scratch.path(), name, kSteps));
    EXPECT_EQ(difference.status, 0) << difference.out << difference.err;
    EXPECT_EQ(run(fmt::format("find {}/{} -type f -size +0 | wc -l", scratch.path(), name)).out,
              "4\n");
  }
}

TEST(Crashes, AllIsSyncedBeforeTheRenameAndThatBeforeAnyRemoval) {
  const ScratchFolder scratch;
  const Outcome outcome =
      run(fmt::format("TRACE=1 {} {}/run 4 | sed 's/-[0-9a-f]\\{{16\\}}//' | uniq | tail -n 16",
                      kJob, scratch.path()));
  EXPECT_EQ(outcome.out, R"(mkdir .lockstep-draft
fsync run
write model.safetensors
fsync model.safetensors
write rank-00000.safetensors
fsync rank-00000.safetensors
write manifest.json
fsync manifest.json
fsync .lockstep-draft
rename step-00000004
fsync run
unlink rank-00000.safetensors
unlink rank-00001.safetensors
unlink model.safetensors
unlink manifest.json
rmdir step-00000002
)");
}

TEST(Crashes, ASecondJobCannotSaveToAFolderInUse) {
  const ScratchFolder scratch;
  const std::string folder = scratch.path() + "/run";
  auto first = std::async(std::launch::async, [&] {
    return run(fmt::format("env HOLD={}/go {} {} 2", scratch.path(), kJob, folder));
  });
  const Outcome second = run(
      fmt::format("until test -d {1}/step-00000002; do sleep 0.05; done; {0} {1} 4", kJob, folder));
  EXPECT_NE(second.status, 0);
  EXPECT_THAT(second.err,
              AllOf(HasSubstr("another job is saving"), HasSubstr("locked by another job")));
  scratch.write("go", "");
  EXPECT_EQ(first.get().status, 0);
  EXPECT_EQ(run(fmt::format("ls {}", folder)).out, "step-00000002\n");
  EXPECT_EQ(run(fmt::format("{} {} 4", kJob, folder)).status, 0);
}

TEST(Crashes, AFullDiskStopsTheJobAndSparesTheLastCheckpoint) {
  if (run("unshare --map-root-user --mount true").status != 0)
    GTEST_SKIP() << "needs user namespaces";
  const ScratchFolder scratch;
  // Room for one checkpoint, and not for two.
  const Outcome outcome =
      run(fmt::format("unshare --map-root-user --mount sh -c 'mount -t tmpfs -o size=32k tmpfs {1} "
                      "&& ! {0} {1} 4 && "
                      "ls -A {1} && mount -o remount,size=1m {1} && {0} {1} 4'",
                      kJob, scratch.path()));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("No space left on device. Free some space"),
                                 HasSubstr("resumed from 2")));
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("step-00000002\n"), Not(HasSubstr("draft"))));
}

}  // namespace
}  // namespace lockstep::testing
