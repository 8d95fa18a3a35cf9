// Jobs on two hosts, which are network namespaces. See two_hosts.sh.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;

class TwoHosts : public ::testing::Test {
 protected:
  void SetUp() override {
    if (on_node_a("true").status != 0) GTEST_SKIP() << "needs namespaces, and iproute2";
  }

  [[nodiscard]] Outcome on_node_a(const std::string& script) const {
    return run(fmt::format("cd '{}'; export CUDA_VISIBLE_DEVICES=; '" LOCKSTEP_TWO_HOSTS
                           "' bash '{}'",
                           folder.path(), folder.write("script", script)));
  }

  const std::string launch = "lockstep run -x CUDA_VISIBLE_DEVICES --hosts node-a:2,node-b:1 ";
  const ScratchFolder folder;
};

TEST_F(TwoHosts, RanksKnowTheirPlacesAndTheChosenVariablesTravel) {
  const Outcome outcome = on_node_a(
      "printf 'node-a slots=2\\nnode-b slots=2\\n' >hosts; export NCCL_DEBUG=warn CHOSEN='a b' "
      "OTHER=o\n"
      "lockstep run --hostfile hosts -x CHOSEN -x SET=s sh -c 'echo $RANK $(hostname) $GROUP_RANK "
      "$LOCAL_RANK/$LOCAL_WORLD_SIZE $WORLD_SIZE $MASTER_ADDR $NCCL_DEBUG $CHOSEN $SET $OTHER "
      "\"$@\"' - : \\$x | sort");
  EXPECT_EQ(outcome.out,
            "0 node-a 0 0/2 4 node-a warn a b s o : $x\n1 node-a 0 1/2 4 node-a warn a b s o : $x\n"
            "2 node-b 1 0/2 4 node-a warn a b s : $x\n3 node-b 1 1/2 4 node-a warn a b s : $x\n")
      << outcome.err;
}

TEST_F(TwoHosts, TheSettingsOfPyTorchAndItsLibrariesTravel) {
  EXPECT_EQ(on_node_a("PYTORCH_A=p CUBLAS_A=c UCX_A=u lockstep run --hosts node-b:1 sh -c 'echo "
                      "$(hostname) $PYTORCH_A $CUBLAS_A $UCX_A'")
                .out,
            "node-b p c u\n");
}

TEST_F(TwoHosts, AFaultOnTheOtherHostIsNamedOnce) {
  EXPECT_THAT(on_node_a(launch + "faulty is-killed").err,
              AllOf(HasSubstr("rank 2, on node-b, was killed by SIGKILL"),
                    ::testing::Not(HasSubstr("rank 0"))));
  EXPECT_THAT(on_node_a(launch + "faulty throws").err,
              HasSubstr("rank 2 failed: the disk is on fire"));
  EXPECT_EQ(occurrences(on_node_a(launch + "faulty skips-a-call").err, "different calls"), 1);
  EXPECT_EQ(occurrences(on_node_a(launch + "faulty returns-0").err, "rank 2 finished while"), 1);
  EXPECT_EQ(occurrences(on_node_a(launch + "faulty waits-in-a-ring").err, "in different groups"),
            1);
  EXPECT_THAT(on_node_a(launch + "--timeout 3 faulty freezes").err,
              ContainsRegex("waited 3 s.*rank 2, on node-b, is missing; it was last seen in "
                            "barrier \"before the fault\""));
}

TEST_F(TwoHosts, RanksThatMpiHasNotStartedAreRefusedWithTheRemedy) {
  const Outcome outcome = on_node_a(
      "job=\"MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 WORLD_SIZE=2 CUDA_VISIBLE_DEVICES= $(command "
      "-v scenario) sum\"\n"
      "$ON_NODE_B node-b env RANK=1 $job & env RANK=0 $job; echo $?; wait $!; echo $?");
  EXPECT_EQ(outcome.out, "1\n1\n");
  EXPECT_THAT(outcome.err,
              ContainsRegex("expected all ranks on one machine.*lockstep run --hosts"));
}

TEST_F(TwoHosts, ACutLinkEndsBothSidesWithAMessage) {
  const Outcome outcome =
      on_node_a(launch +
                "--timeout 4 --log-dir . faulty trains-for-ever >out & job=$!\n"
                "until grep -qs training out; do sleep 0.05; done; ip link set wire down; wait "
                "$job; echo status=$?\n"
                "while grep -qs '^faulty$' /proc/[0-9]*/comm; do sleep 0.1; done; cat rank-2.log");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, ContainsRegex("waited 4 s.*rank 2, on node-b, is missing"));
  EXPECT_THAT(outcome.out, ContainsRegex("status=1\n.*waited 4 s.*rank 0, on node-a, is missing"));
}

TEST_F(TwoHosts, SigtermReachesTheOtherHost) {
  const Outcome outcome = on_node_a(
      launch +
      "sh -c 'trap \"echo saved on \\$(hostname); exit\" TERM; touch up$RANK; sleep 100 & wait' &\n"
      "until [ -e up0 -a -e up1 -a -e up2 ]; do sleep 0.05; done; kill $!; wait $!");
  EXPECT_EQ(outcome.status, 143);
  EXPECT_THAT(outcome.out, HasSubstr("saved on node-b"));
}

TEST_F(TwoHosts, TheDoctorExaminesEachHostAndThePathBetweenThem) {
  const Outcome well = on_node_a("lockstep doctor --hosts node-a,node-b --json");
  ASSERT_EQ(well.status, 0) << well.out;
  const nlohmann::json report = well.json();
  std::vector<std::string> names;
  for (const auto& check : report.at("checks")) names.push_back(check.at("name"));
  EXPECT_THAT(names, ::testing::IsSupersetOf({"node-a", "node-b", "host"}));

  const ScratchFolder folder;
  const std::string file = folder.path() + "/report.txt";
  const Outcome unreachable =
      on_node_a("lockstep doctor --hosts node-a,ada@192.0.2.9 --report " + file);
  EXPECT_EQ(unreachable.status, 1);
  EXPECT_THAT(unreachable.out, ContainsRegex("FAIL +ada@192.0.2.9.*ssh ada@192.0.2.9"));
  EXPECT_THAT(run("cat " + file).out, ContainsRegex("FAIL +<user>@<host>.*ssh <user>@<host>"));
}

}  // namespace
}  // namespace lockstep::testing
