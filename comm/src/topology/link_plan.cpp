#include "comm/internal/launcher/link_plan.h"

#include <algorithm>

#include <fmt/format.h>

#include "comm/internal/launcher/verdict.h"

namespace lockstep::detail {
namespace {

/// RTX 50 cards and their workstation kin, on which older NCCLs fail even without peer-to-peer.
constexpr int kConsumerBlackwell = 12;
constexpr int kFirstNcclForBlackwell = 22602;

/// From these versions on, NCCL's shared-memory transport uses cuMem and not /dev/shm, as long as
/// it may ask the kernel about NUMA.
constexpr int kFirstNcclWithCumemHost = 22400;
constexpr int kFirstCudaWithCumemHost = 12060;
/// 9.2 MiB for each of two channels.
constexpr std::uint64_t kShmBytesPerConnection = 19 << 20;

/// What each rank's proxy takes for a connection over the network, or for any without cuMem.
constexpr std::uint64_t kShmBytesPerProxy = 34'200'000;

/// A rank receives from its neighbours in the ring and in the tree, and from each peer that sends.
std::uint64_t shm_bytes_for(std::size_t ranks) {
  return ranks * (2 + ranks - 1) * kShmBytesPerConnection;
}

/// Whether NCCL may go through host memory between any two of these GPUs. Only NVLink rules that
/// out: NCCL does not use peer-to-peer across a host bridge, even where the driver offers it.
bool has_host_path(const Inventory& inventory, LinkMode mode,
                   const std::vector<std::string>& uuids) {
  if (mode >= LinkMode::no_p2p) return mode < LinkMode::sockets;
  const std::set paths = paths_among(inventory, uuids);
  return paths.contains(PeerPath::none) || paths.contains(PeerPath::p2p);
}

}  // namespace

std::set<PeerPath> paths_among(const Inventory& inventory, const std::vector<std::string>& uuids) {
  std::set<PeerPath> paths;
  for (const std::string& one : uuids) {
    for (const std::string& other : uuids) {
      if (one != other) paths.insert(inventory.path(one, other));
    }
  }
  return paths;
}

LinkPlan cautious_plan(const Inventory& inventory, const std::vector<std::string>& uuids) {
  if (std::ranges::any_of(uuids, [&](const auto& uuid) { return inventory.find(uuid) < 0; })) {
    return {LinkMode::no_p2p,
            "the driver does not describe these GPUs, so peer-to-peer is not trusted"};
  }
  const auto any_gpu = [&](auto holds) {
    return std::ranges::any_of(
        uuids, [&](const auto& uuid) { return holds(inventory.gpus[inventory.find(uuid)]); });
  };

  if (inventory.nccl != 0 && inventory.nccl < kFirstNcclForBlackwell &&
      any_gpu([](const Gpu& gpu) { return gpu.generation == kConsumerBlackwell; })) {
    return {LinkMode::staging,
            fmt::format("NCCL {} fails on these cards; {} is the first that works",
                        describe_nccl(inventory.nccl), describe_nccl(kFirstNcclForBlackwell))};
  }
  if (uuids.size() < 2)
    return {LinkMode::direct, "with one GPU there is no peer-to-peer link to distrust"};
  if (!any_gpu([](const Gpu& gpu) { return !gpu.is_data_centre; })) {
    return {LinkMode::direct, "these are data-centre GPUs"};
  }
  if (paths_among(inventory, uuids).contains(PeerPath::nvlink))
    return {LinkMode::nvlink,
            "NVLink is trusted, and peer-to-peer over PCIe is not until it is proved"};
  return {LinkMode::no_p2p,
          "peer-to-peer over PCIe can hang these cards, so it is off until it is proved"};
}

bool lacks_shared_memory(const Inventory& inventory, LinkMode mode,
                         const std::vector<std::string>& uuids) {
  if (uuids.size() < 2 || mode == LinkMode::staging) return false;
  const bool has_cumem_host =
      mode <= LinkMode::no_p2p && inventory.nccl >= kFirstNcclWithCumemHost &&
      inventory.driver_cuda >= kFirstCudaWithCumemHost && inventory.has_numa_calls;
  std::uint64_t needed = mode >= LinkMode::no_cumem ? uuids.size() * kShmBytesPerProxy : 0;
  if (!has_cumem_host && has_host_path(inventory, mode, uuids))
    needed += shm_bytes_for(uuids.size());
  return inventory.free_shm_bytes < needed;
}

std::string shared_memory_remedy(std::size_t ranks) {
  return fmt::format("Give /dev/shm {0} GB; in Docker, pass --shm-size={0}g.",
                     ((shm_bytes_for(ranks) + ranks * kShmBytesPerProxy) >> 30) + 1);
}

LinkPlan plan_links(const Inventory& inventory, const std::vector<std::string>& uuids) {
  if (const auto mode = forced_link_mode()) return {*mode, "LOCKSTEP_LINK asks for it"};
  StoredVerdict verdict = load_verdict(inventory, uuids);
  LinkPlan plan = verdict.mode ? LinkPlan{*verdict.mode, "`lockstep doctor` proved it"}
                               : cautious_plan(inventory, uuids);
  plan.note = std::move(verdict.note);
  plan.staging_from = verdict.staging_from;
  if (lacks_shared_memory(inventory, plan.mode, uuids)) {
    plan.mode = LinkMode::staging;
    plan.reason = fmt::format("/dev/shm has only {} MB free", inventory.free_shm_bytes >> 20);
    plan.note +=
        fmt::format("{}{}, so GPU tensors are staged through host memory, without NCCL. {}",
                    plan.note.empty() ? "" : " ", plan.reason, shared_memory_remedy(uuids.size()));
  }
  return plan;
}

}  // namespace lockstep::detail
