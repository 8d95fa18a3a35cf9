// Jobs under a real Slurm of one node. See one_node_slurm.sh.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

TEST(Slurm, PlainSrunStartsAJobAndItsFaultsAreNamed) {
  const ScratchFolder folder;
  const std::string script = folder.write("script", R"(export CUDA_VISIBLE_DEVICES=
for program in 'scenario sum' 'scenario outlives-world' 'faulty skips-a-call' 'faulty is-killed' 'faulty returns-3'; do
  srun -n 2 $program; echo "$program: $?"
done
srun -n 1 lockstep run -n 3 scenario sum)");
  const Outcome outcome = run(fmt::format("'" LOCKSTEP_ONE_NODE_SLURM "' bash '{}'", script), 300);
  if (outcome.status == 77) GTEST_SKIP() << outcome.err;
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 4) << outcome.err;
  EXPECT_EQ(occurrences(outcome.out, "sum=18 "), 3);
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("sum: 0\n"), HasSubstr("outlives-world: 0\n"),
                                 HasSubstr("skips-a-call: 1\n"), HasSubstr("is-killed: 137\n"),
                                 HasSubstr("returns-3: 3\n")));
  EXPECT_EQ(occurrences(outcome.err, "ranks made different calls"), 1);
  EXPECT_THAT(outcome.err, ContainsRegex("rank 1, on [^,]+, has ended while rank 0 waits"));
}

}  // namespace
}  // namespace lockstep::testing
