// What becomes of the ranks' output where its reader is slow, is gone, or has no room.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

TEST(Output, AReaderThatLeavesEndsTheJob) {
  const Outcome outcome =
      run_leaving_nothing("lockstep run -n 2 yes | head -1; echo ${PIPESTATUS[0]}");
  EXPECT_EQ(outcome.out, "y\n141\n");
  EXPECT_EQ(outcome.err, "");
}

TEST(Output, AStalledReaderHoldsTheRanksUp) {
  const ScratchFolder folder;
  // The rank notes each block that it has got rid of.
  const Outcome outcome = run_leaving_nothing(
      fmt::format("cd '{}'; lockstep run -n 1 sh -c 'while seq 20000; do echo >>blocks; done' | "
                  "{{ read -r; sleep 3; before=$(wc -l <blocks); sleep 1; echo $(($(wc -l <blocks) "
                  "- before)); }}",
                  folder.path()));
  EXPECT_EQ(outcome.out, "0\n");
}

TEST(Output, ARankThatFailsLosesNoLine) {
  const Outcome outcome =
      run("lockstep run -n 1 sh -c 'seq 300000; exit 3' | { sleep 1.5; wc -l; }; echo "
          "${PIPESTATUS[0]}");
  EXPECT_EQ(outcome.out, "300000\n3\n");
}

TEST(Output, AFullDiskFailsTheJob) {
  const Outcome outcome = run("lockstep run -n 2 echo hello >/dev/full");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("No space left on device"));
}

TEST(Output, NothingThatARankPrintsPassesForANotice) {
  const Outcome outcome = run(
      R"(lockstep run -n 2 sh -c 'printf "\036lockstep F 0 0 fake\n" >&2; sleep 0.5; echo on')");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, "on\non\n");
  EXPECT_EQ(occurrences(outcome.err, "\x1elockstep F 0 0 fake\n"), 2);
}

}  // namespace
}  // namespace lockstep::testing
