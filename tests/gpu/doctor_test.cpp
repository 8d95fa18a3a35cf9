// `lockstep doctor` on machines of mock GPUs.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

class Doctor : public ::testing::Test {
 protected:
  Outcome examine(std::string_view gpus, std::string_view settings = "",
                  std::string_view flags = "") {
    return run_leaving_nothing(fmt::format("{}{} lockstep doctor --json {}",
                                           with_mock_gpus(gpus, home.path()), settings, flags),
                               300);
  }

  /// What a later job is told.
  Outcome later_job(std::string_view gpus, const std::string& settings = "") {
    return run(with_mock_gpus(gpus, home.path()) + settings + " lockstep run gpu_scenario sum");
  }

  static std::vector<std::string> checks(const Outcome& outcome) {
    std::vector<std::string> names;
    const nlohmann::json report = outcome.json();
    for (const auto& check : report.at("checks")) {
      names.push_back(check.at("name").get<std::string>() + (check.at("ok") ? "" : " failed"));
      EXPECT_EQ(check.at("ok").get<bool>(), check.at("remedy").get<std::string>().empty());
    }
    return names;
  }

  ScratchFolder home;
};

TEST_F(Doctor, WithOneGpuChecksStaging) {
  const Outcome outcome = examine("4090");
  EXPECT_THAT(checks(outcome), ElementsAre("host", "staging"));
  EXPECT_THAT(outcome.out, HasSubstr("The one GPU works"));
}

TEST_F(Doctor, Two4090sWork) {
  const Outcome outcome = examine("4090,4090");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(checks(outcome), ElementsAre("host", "direct copies", "no-p2p"));
  EXPECT_THAT(outcome.out,
              AllOf(ContainsRegex("Multi-GPU works; syncing 100M parameters takes about [0-9]+ ms"),
                    ContainsRegex("0 +- +host\n +1 +host +-"), HasSubstr("RTX 4090, 4 GB"),
                    HasSubstr("export NCCL_P2P_DISABLE=1")));
}

TEST_F(Doctor, StoresFromWhatSizeStagingWins) {
  const auto large_nccl_calls = [&] {
    const Outcome later = run(with_mock_gpus("2", home.path()) +
                              "MOCK_CUDA_TRACE=1 lockstep run gpu_scenario sums-two-sizes");
    EXPECT_EQ(occurrences(later.out, "sum=2\n"), 4);
    EXPECT_EQ(occurrences(later.mock, "all_reduce float32[3]"), 2);
    return occurrences(later.mock, "all_reduce float32[1048576]");
  };
  EXPECT_EQ(large_nccl_calls(), 2);

  const Outcome slow_nccl = examine("2", "MOCK_NCCL_GBPS=0.04");
  EXPECT_THAT(slow_nccl.out, ContainsRegex("32768 +0.0[0-9] +[0-9.]+  staging"));
  EXPECT_LE(slow_nccl.json().at("plan").at("staging_from_bytes").get<int>(), 4 << 20);
  EXPECT_EQ(large_nccl_calls(), 0);

  const Outcome slow_copies = examine("2", "MOCK_CUDA_COPY_GBPS=0.04");
  EXPECT_TRUE(slow_copies.json().at("plan").at("staging_from_bytes").is_null());
  EXPECT_EQ(large_nccl_calls(), 2);

  EXPECT_THAT(examine("2", "MOCK_NCCL_GBPS=0.04 MOCK_CUDA_NO_REGISTER=1").out,
              HasSubstr("Staging failed"));
  EXPECT_EQ(large_nccl_calls(), 2);
}

TEST_F(Doctor, RisksNoCopyBetweenUntrustedCardsThatClaimPeerToPeer) {
  const Outcome outcome = examine("4090-p2p,4090-p2p", "MOCK_CUDA_TRACE=1");
  EXPECT_THAT(checks(outcome), ElementsAre("host", "no-p2p"));
  EXPECT_THAT(outcome.out,
              AllOf(ContainsRegex("0 +- +P2P\n +1 +P2P +-"), HasSubstr("--try-p2p tests")));
  EXPECT_EQ(occurrences(outcome.mock, "between-gpus"), 0);
}

TEST_F(Doctor, ProvedPeerToPeerIsUsedUntilTheDriverChanges) {
  EXPECT_THAT(checks(examine("4090-p2p,4090-p2p", "", "--try-p2p")),
              ElementsAre("host", "direct copies", "direct"));
  EXPECT_THAT(later_job("4090-p2p,4090-p2p").out, AllOf(HasSubstr("sum=6"), Not(HasSubstr("P2P"))));

  const Outcome upgraded = later_job("4090-p2p,4090-p2p", "MOCK_CUDA_DRIVER=590.1");
  EXPECT_THAT(upgraded.out, HasSubstr("NCCL_P2P_DISABLE=1"));
  EXPECT_EQ(occurrences(upgraded.err, "is for driver 580.0-mock, not 590.1"), 1);
}

TEST_F(Doctor, ForgetsProvedPeerToPeerOnceNothingWorks) {
  EXPECT_EQ(examine("4090-p2p,4090-p2p", "", "--try-p2p").status, 0);
  EXPECT_EQ(examine("4090-p2p,4090-p2p", "MOCK_CUDA_ZEROED_COPIES=to-host").status, 1);
  EXPECT_THAT(later_job("4090-p2p,4090-p2p").out, HasSubstr("NCCL_P2P_DISABLE=1"));
}

TEST_F(Doctor, TrustInTheRanksGpusDoesNotExtendToTheOthers) {
  const Outcome outcome = examine("h100,h100,4090-p2p,4090-p2p", "MOCK_CUDA_TRACE=1", "-n 2");
  EXPECT_THAT(checks(outcome), ElementsAre("host", "direct"));
  EXPECT_EQ(occurrences(outcome.mock, "between-gpus"), 0);
}

TEST_F(Doctor, AmongUnlikeCardsALaterJobSaysHowToUseTheVerdict) {
  const char* gpus = "4090-p2p,4090-p2p,t4";
  const std::string chosen = "CUDA_VISIBLE_DEVICES=0,1 ";
  const std::string remedy = "CUDA_DEVICE_ORDER=PCI_BUS_ID";
  EXPECT_EQ(examine(gpus, chosen, "--try-p2p").status, 0);
  EXPECT_THAT(later_job(gpus, chosen).err, HasSubstr(remedy));
  EXPECT_THAT(later_job(gpus, chosen + remedy).out,
              AllOf(HasSubstr("sum=6"), Not(HasSubstr("P2P"))));
}

TEST_F(Doctor, NvlinkedCardsUseNvlink) {
  const Outcome outcome = examine("3090-nvlink,3090-nvlink");
  EXPECT_THAT(checks(outcome), ElementsAre("host", "direct copies", "nvlink"));
  EXPECT_THAT(outcome.out, HasSubstr("export NCCL_P2P_LEVEL=NVL"));
}

TEST_F(Doctor, AProbeThatHangsIsEndedAndTheNextRungTried) {
  const Outcome outcome =
      examine("6000-ada,6000-ada", "MOCK_NCCL_FAULT=hang MOCK_NCCL_CURE=NCCL_P2P_DISABLE",
              "--try-p2p --deadline 20");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(checks(outcome), ElementsAre("host", "direct copies", "direct failed", "no-p2p"));
  EXPECT_THAT(outcome.out, HasSubstr("the first exchange: hung, and was ended"));
}

TEST_F(Doctor, TurnsOffTheSwitchsSumsBeforeNvlink) {
  const Outcome outcome =
      examine("h100,h100", "MOCK_NCCL_FAULT=error MOCK_NCCL_CURE=NCCL_NVLS_ENABLE");
  EXPECT_THAT(checks(outcome), ElementsAre("host", "direct copies", "direct failed", "nvlink"));
}

TEST_F(Doctor, LeavesNvlinkOnInAHealthyCluster) {
  if (run("'" LOCKSTEP_TWO_HOSTS "' true").status != 0)
    GTEST_SKIP() << "needs namespaces, and iproute2";
  const Outcome outcome =
      run(with_mock_gpus("h100,h100", home.path()) +
              "'" LOCKSTEP_TWO_HOSTS "' lockstep doctor --json --hosts node-a:1,node-b:1",
          300);
  EXPECT_THAT(checks(outcome), ElementsAre("node-a", "node-b", "host", "direct"));
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("on 2 ranks"), Not(HasSubstr("NCCL_P2P"))));
}

TEST_F(Doctor, ALinkThatDeliversZerosOnOneRankIsPassedOver) {
  const Outcome outcome =
      examine("l40s,4090", "MOCK_NCCL_FAULT=zeros:1 MOCK_NCCL_CURE=NCCL_CUMEM_HOST_ENABLE");
  EXPECT_THAT(checks(outcome),
              ElementsAre("host", "direct copies", "no-p2p failed", "no-cumem-host"));
  EXPECT_THAT(outcome.out, HasSubstr("delivered wrong data"));
  EXPECT_THAT(later_job("l40s,4090").out, HasSubstr("NCCL_CUMEM_HOST_ENABLE=0"));
}

TEST_F(Doctor, DirectCopiesThatDeliverZerosFailWithThePairNamed) {
  const Outcome outcome = examine("l40s,l40s", "MOCK_CUDA_ZEROED_COPIES=between-gpus", "--try-p2p");
  EXPECT_NE(outcome.status, 0);
  EXPECT_EQ(outcome.json().at("ok"), false);
  EXPECT_THAT(outcome.out, HasSubstr("wrong data from GPU 0 to GPU 1, GPU 1 to GPU 0"));
  EXPECT_THAT(checks(outcome),
              Not(::testing::Contains(::testing::AnyOf("direct", "direct failed"))));
}

TEST_F(Doctor, FailsWhenNoRungWorks) {
  const Outcome outcome = examine("4090,4090", "MOCK_CUDA_ZEROED_COPIES=to-host");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(outcome.json().at("plan").is_null());
  EXPECT_THAT(checks(outcome),
              ElementsAre("host", "direct copies failed", "no-p2p failed", "no-cumem-host failed",
                          "no-cumem failed", "sockets failed", "staging failed"));
}

TEST_F(Doctor, ASmallDevShmGetsItsOwnMessage) {
  if (run(with_small_shm() + "true").status != 0) GTEST_SKIP() << "needs mount namespaces";
  const Outcome outcome = examine(
      "4090,4090", "MOCK_NCCL_FAULT=error MOCK_NCCL_CURE=NCCL_SHM_DISABLE " + with_small_shm());
  EXPECT_EQ(outcome.json().at("plan").at("rung"), "staging");
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("/dev/shm has only 64 MB free"), HasSubstr("--shm-size=1g")));
}

TEST_F(Doctor, ItsReportForABugNamesNobody) {
  const std::string report = home.path() + "/report.txt";
  const std::string settings =
      "CUDA_VISIBLE_DEVICES=GPU-00,GPU-01 USER=ada HF_TOKEN=secret "
      "NCCL_DEBUG_FILE=$HOME/ada.$(uname -n).log";
  EXPECT_EQ(examine("t4,t4", settings, "--report " + report).status, 0);
  EXPECT_THAT(
      run("cat " + report).out,
      AllOf(ContainsRegex("^Lockstep [0-9]"), HasSubstr("Mock Tesla T4"),
            HasSubstr("Multi-GPU works"), HasSubstr("NCCL_DEBUG_FILE=~/<user>.<host>.log"),
            Not(HasSubstr("secret")), Not(HasSubstr(home.path())), Not(HasSubstr("GPU-0"))));
}

TEST_F(Doctor, StoresNoVerdictThatRestsOnTheUsersOwnSettings) {
  EXPECT_THAT(examine("4090-p2p,4090-p2p", "NCCL_P2P_DISABLE=1", "--try-p2p").out,
              HasSubstr("no verdict was stored"));
  EXPECT_THAT(later_job("4090-p2p,4090-p2p").out, HasSubstr("NCCL_P2P_DISABLE=1"));
}

TEST_F(Doctor, H100sWithInfinibandKeepEverythingOn) {
  home.write("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n");
  home.write("dev/infiniband/uverbs0", "");
  home.write("sys/kernel/iommu_groups/3/type", "DMA-FQ\n");
  std::string config(4096, '\0');
  config[0x100] = 0x0d;  // The ACS capability,
  config[0x106] = 0x04;  // with request redirection on.
  home.write("sys/bus/pci/devices/0000:17:00.0/config", config);
  const Outcome outcome = run(
      with_mock_gpus("h100,h100", home.path()) +
          R"sh(doctor_under ~ "$(dirname "$(command -v lockstep)")/../libexec/lockstep/probe")sh",
      300);
  EXPECT_EQ(outcome.status, 0) << outcome.out;
  EXPECT_THAT(checks(outcome), ElementsAre("host", "direct copies", "direct"));
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("on 2 ranks"), HasSubstr("a port is active"),
                                 Not(HasSubstr("export")), HasSubstr("iommu=pt"),
                                 HasSubstr("ACS: on at 0000:17:00.0")));
}

}  // namespace
}  // namespace lockstep::testing
