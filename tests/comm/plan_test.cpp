// The link plan and the stored verdict, through the mock's NVML.

#include <cstdlib>
#include <fstream>

#include <gmock/gmock.h>

#include "comm/internal/launcher/link_plan.h"
#include "comm/internal/launcher/verdict.h"
#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using namespace detail;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;

class Plan : public ::testing::Test {
 protected:
  void SetUp() override {
    setenv("XDG_CACHE_HOME", root.path().c_str(), 1);
    for (const char* name : {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LOCKSTEP_LINK"})
      unsetenv(name);
  }

  Inventory machine(const char* gpus) {
    setenv("MOCK_CUDA_GPUS", gpus, 1);
    Inventory inventory = take_inventory(root.path());
    for (std::size_t i = 0; i < inventory.gpus.size(); ++i)
      inventory.gpus[i].uuid = "GPU-" + std::to_string(i) + "abc";
    inventory.driver = "550.54";
    inventory.driver_cuda = 12040;
    inventory.has_numa_calls = true;
    inventory.nccl = 22903;
    inventory.free_shm_bytes = 8ULL << 30;
    return inventory;
  }

  static LinkPlan plan_for(const Inventory& inventory) {
    return plan_links(inventory, visible_gpus(inventory));
  }

  std::vector<std::string> visible(const char* gpus, const char* choice) {
    setenv("CUDA_VISIBLE_DEVICES", choice, 1);
    return visible_gpus(machine(gpus));
  }

  ScratchFolder root;
};

TEST_F(Plan, TrustsOnlyLinksWithAGoodRecord) {
  EXPECT_EQ(plan_for(machine("4090,4090")).mode, LinkMode::no_p2p);
  EXPECT_EQ(plan_for(machine("4090-p2p,4090-p2p")).mode, LinkMode::no_p2p);
  EXPECT_EQ(plan_for(machine("5090,5090")).mode, LinkMode::no_p2p);
  EXPECT_EQ(plan_for(machine("3090-nvlink,3090-nvlink")).mode, LinkMode::nvlink);
  EXPECT_EQ(plan_for(machine("6000-ada,6000-ada")).mode, LinkMode::no_p2p);
  EXPECT_EQ(plan_for(machine("pro-6000,pro-6000")).mode, LinkMode::no_p2p);
  EXPECT_EQ(plan_for(machine("l40s,l40s")).mode, LinkMode::direct);
  EXPECT_EQ(plan_for(machine("h100,4090")).mode, LinkMode::no_p2p);
  EXPECT_EQ(plan_for(machine("3090-nvlink,4090,3090-nvlink")).mode, LinkMode::nvlink);
  EXPECT_EQ(plan_for(machine("4090")).mode, LinkMode::direct);
  EXPECT_THAT(machine("").gpus, IsEmpty());
  EXPECT_EQ(plan_links(machine(""), {"GPU-a", "GPU-b"}).mode, LinkMode::no_p2p);
}

TEST_F(Plan, AvoidsAnNcclThatIsTooOldForRtx50) {
  Inventory inventory = machine("5090,5090");
  inventory.nccl = 22501;
  EXPECT_EQ(plan_for(inventory).mode, LinkMode::staging);
  EXPECT_THAT(plan_for(inventory).reason, HasSubstr("2.25.1"));
}

TEST_F(Plan, LeavesInfinibandOnOnlyWhereAPortIsUsable) {
  const char* eight = "h100,h100,h100,h100,h100,h100,h100,h100";
  const auto settings = [&] {
    const Inventory inventory = machine(eight);
    return settings_for(plan_for(inventory).mode, inventory.has_infiniband);
  };
  root.write("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n");
  root.write("dev/infiniband/uverbs0", "");
  EXPECT_THAT(settings(), ElementsAre(Pair("NCCL_IB_DISABLE", "1")));
  root.write("sys/class/infiniband/mlx5_1/ports/1/state", "4: ACTIVE\n");
  EXPECT_THAT(settings(), IsEmpty());
}

TEST_F(Plan, GoesRoundASmallDevShmOnlyWhereNcclNeedsIt) {
  Inventory inventory = machine("4090,4090");
  inventory.free_shm_bytes = 64 << 20;
  EXPECT_EQ(plan_for(inventory).mode, LinkMode::staging);
  EXPECT_THAT(plan_for(inventory).note, HasSubstr("--shm-size"));
  inventory.driver_cuda = 13000;
  EXPECT_EQ(plan_for(inventory).mode, LinkMode::no_p2p);
  inventory.has_numa_calls = false;
  EXPECT_EQ(plan_for(inventory).mode, LinkMode::staging);
}

TEST_F(Plan, ARanksNeedOfDevShmGrowsWithItsPeers) {
  const auto plan_with_128_mb_a_rank = [&](const char* count) {
    Inventory inventory = machine(count);
    inventory.free_shm_bytes = inventory.gpus.size() << 27;
    return plan_for(inventory);
  };
  EXPECT_EQ(plan_with_128_mb_a_rank("2").mode, LinkMode::no_p2p);
  EXPECT_EQ(plan_with_128_mb_a_rank("8").mode, LinkMode::staging);
  EXPECT_THAT(plan_with_128_mb_a_rank("8").note, HasSubstr("--shm-size=2g"));
}

TEST_F(Plan, TheLowerRungsTurnOffNvlsAndInfiniband) {
  const auto settings = [](LinkMode mode) { return settings_for(mode, /*has_infiniband=*/true); };
  EXPECT_THAT(settings(LinkMode::direct), IsEmpty());
  EXPECT_EQ(settings(LinkMode::nvlink)["NCCL_NVLS_ENABLE"], "0");
  EXPECT_FALSE(settings(LinkMode::no_cumem).contains("NCCL_IB_DISABLE"));
  EXPECT_EQ(settings(LinkMode::sockets)["NCCL_IB_DISABLE"], "1");
}

TEST_F(Plan, StagesWhereAnyRungWouldOverfillDevShm) {
  const std::vector<std::string> pair{"GPU-0abc", "GPU-1abc"};
  const auto in_docker = [&](const char* gpus) {
    Inventory inventory = machine(gpus);
    inventory.free_shm_bytes = 64 << 20;
    return inventory;
  };
  EXPECT_TRUE(lacks_shared_memory(in_docker("4090,4090"), LinkMode::sockets, pair));
  EXPECT_FALSE(lacks_shared_memory(in_docker("4090,4090"), LinkMode::staging, pair));
  Inventory data_centre = in_docker("h100,h100");
  EXPECT_EQ(plan_for(data_centre).mode, LinkMode::direct);
  for (Gpu& gpu : data_centre.gpus) std::ranges::fill(gpu.paths, PeerPath::none);
  EXPECT_EQ(plan_for(data_centre).mode, LinkMode::staging);
}

TEST_F(Plan, T4sInAContainerDoNotCountOnPeerToPeer) {
  Inventory inventory = machine("t4,t4");
  inventory.has_numa_calls = false;
  EXPECT_EQ(plan_for(inventory).mode, LinkMode::direct);
  inventory.free_shm_bytes = 64 << 20;
  EXPECT_EQ(plan_for(inventory).mode, LinkMode::staging);
}

TEST_F(Plan, HonoursCudaVisibleDevices) {
  const char* four = "4090,4090,4090,4090";
  EXPECT_THAT(visible(four, "3, 1"), ElementsAre("GPU-3abc", "GPU-1abc"));
  EXPECT_THAT(visible(four, "GPU-2ab,0"), ElementsAre("GPU-2abc", "GPU-0abc"));
  EXPECT_THAT(visible(four, "0,-1,2"), ElementsAre("GPU-0abc"));
  EXPECT_THAT(visible(four, ""), IsEmpty());
  EXPECT_EQ(visible("4090,h100,h100", "1,2").size(), 3);
  setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
  EXPECT_THAT(visible("4090,h100,h100", "1,2"), ElementsAre("GPU-1abc", "GPU-2abc"));
}

TEST_F(Plan, AVerdictHoldsForItsGpusDriverAndNccl) {
  const Inventory inventory = machine("4090,4090,4090");
  store_verdict(inventory, {"GPU-0abc", "GPU-1abc"}, LinkMode::direct);
  EXPECT_EQ(plan_links(inventory, {"GPU-1abc", "GPU-0abc"}).mode, LinkMode::direct);

  const auto expect_ignored = [](const Inventory& now, const char* second, const char* why) {
    const LinkPlan plan = plan_links(now, {"GPU-0abc", second});
    EXPECT_EQ(plan.mode, LinkMode::no_p2p);
    EXPECT_THAT(plan.note, HasSubstr(why));
  };
  expect_ignored(inventory, "GPU-2abc", "does not cover GPU-2abc");
  Inventory upgraded = inventory;
  upgraded.nccl = 23007;
  expect_ignored(upgraded, "GPU-1abc", "is for NCCL 2.29.3, not 2.30.7");
  upgraded.driver = "580.1";
  expect_ignored(upgraded, "GPU-1abc", "is for driver 550.54, not 580.1");

  for (const char* damage :
       {"", "{\"format\": 1, \"gpus\": [", "[]", R"({"format": 1, "driver": 7})"}) {
    std::ofstream(verdict_path(inventory)) << damage;
    expect_ignored(inventory, "GPU-1abc", "is damaged");
  }
  std::ofstream(verdict_path(inventory)) << R"({"format": 2})";
  expect_ignored(inventory, "GPU-1abc", "has format 2");
}

TEST_F(Plan, AVerdictOfFormatOneOpens) {
  // Users have these on disk, so neither the name nor the text below may ever be edited.
  root.write(
      "lockstep/verdict-99c51f03a3058f6d.json",
      R"({"format": 1, "gpus": ["GPU-0abc", "GPU-1abc"], "driver": "550.54", "nccl": 22903, "rung": "no-cumem"})");
  EXPECT_EQ(plan_for(machine("4090,4090")).mode, LinkMode::no_cumem);
  EXPECT_FALSE(plan_for(machine("4090,4090")).staging_from);
}

TEST_F(Plan, UsesStagingBesideNcclOnlyByAVerdict) {
  const Inventory inventory = machine("4090,4090");
  EXPECT_FALSE(plan_for(inventory).staging_from);
  store_verdict(inventory, {"GPU-0abc", "GPU-1abc"}, LinkMode::no_p2p, 4096);
  EXPECT_EQ(plan_for(inventory).staging_from, 4096);
}

}  // namespace
}  // namespace lockstep::testing
