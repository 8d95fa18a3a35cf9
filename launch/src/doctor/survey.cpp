#include "launch/src/doctor/survey.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <fstream>

#include <fmt/format.h>

namespace lockstep::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gpu, uuid, name, memory_bytes, generation, is_data_centre, paths,
                                   near_cores)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inventory, driver, driver_cuda, nccl, gpus, has_infiniband,
                                   free_shm_bytes, has_numa_calls)

}  // namespace lockstep::detail

namespace lockstep::launch {
namespace {

namespace fs = std::filesystem;

std::string iommu_hint(const fs::path& root) {
  std::error_code ignored;
  for (const auto& group : fs::directory_iterator(root / "sys/kernel/iommu_groups", ignored)) {
    std::string type;
    std::ifstream(group.path() / "type") >> type;
    if (type.starts_with("DMA")) {
      return "IOMMU: on, and translating addresses, which can make peer-to-peer hang. For "
             "peer-to-peer, boot with iommu=pt.";
    }
  }
  return "IOMMU: off or passing through.";
}

/// Whether a PCIe function redirects its peers' traffic; unset if only root may see.
std::optional<bool> redirects_peers(const fs::path& config_file) {
  constexpr std::size_t kExtendedStart = 0x100;
  constexpr std::uint32_t kAcsId = 0xd;
  constexpr std::uint32_t kRequestRedirect = 1U << 18;
  std::array<std::uint32_t, 1024> words{};
  std::ifstream file(config_file, std::ios::binary);
  file.read(reinterpret_cast<char*>(words.data()), sizeof(words));
  if (file.gcount() < static_cast<std::streamsize>(kExtendedStart)) return std::nullopt;
  // The capabilities form a list, which a broken device could make endless.
  std::size_t at = kExtendedStart / 4;
  for (std::size_t hops = 0; at != 0 && at + 1 < words.size() && hops < words.size(); ++hops) {
    if ((words[at] & 0xffff) == kAcsId) return (words[at + 1] & kRequestRedirect) != 0;
    at = (words[at] >> 20) / 4;
  }
  return false;
}

std::string acs_hint(const fs::path& root) {
  std::error_code ignored;
  bool is_hidden = false;
  for (const auto& device : fs::directory_iterator(root / "sys/bus/pci/devices", ignored)) {
    const std::optional<bool> redirects = redirects_peers(device.path() / "config");
    is_hidden = is_hidden || !redirects;
    if (redirects == true) {
      return fmt::format(
          "ACS: on at {}, which can make peer-to-peer slow or hang. For "
          "peer-to-peer, turn it off in the BIOS.",
          device.path().filename().string());
    }
  }
  return is_hidden ? "ACS: unknown; only root can see it." : "ACS: off.";
}

}  // namespace

bool survey(const Probes& probes, const fs::path& root, Findings& findings) {
  Machine& machine = findings.machine;
  const cpu_set_t cores = detail::allowed_cores();
  machine.cores = CPU_COUNT(&cores);
  machine.hints = {iommu_hint(root), acs_hint(root)};

  // Even NVML hangs on a wedged card. The child's deadline is the one that decides.
  const auto describe = [&] {
    std::puts(nlohmann::json(detail::take_inventory(root, 2 * probes.deadline)).dump().c_str());
    return 0;
  };
  const ChildResult driver = run_child(describe, probes.deadline);
  if (!driver.succeeded) {
    findings.checks.push_back(
        {.name = "driver",
         .detail = driver.timed_out ? "NVML hung" : "NVML crashed",
         .remedy = "A GPU may be wedged. Reset it with nvidia-smi --gpu-reset, or reboot."});
    return false;
  }
  nlohmann::json::parse(driver.out).get_to(machine.inventory);

  const ProbeResult libtorch = probes.run("describe");
  if (!libtorch.child.succeeded) {
    findings.checks.push_back(
        {.name = "LibTorch",
         .detail = libtorch.failure(),
         .remedy = "Check that the driver is new enough for LibTorch's CUDA, and "
                   "that Lockstep is built against the LibTorch that is installed."});
    return false;
  }
  machine.software = {libtorch.facts.at("libtorch"), libtorch.facts.at("cuda"),
                      libtorch.facts.at("mpi")};
  libtorch.facts.at("uuids").get_to(machine.uuids);
  if (machine.uuids.empty() && !detail::visible_gpus(machine.inventory).empty()) {
    machine.hints.emplace_back(
        "The driver shows GPUs that LibTorch does not see. Use a CUDA build "
        "of LibTorch, and a driver that is new enough for it.");
  }
  return true;
}

std::optional<HostsSurvey> survey_hosts(const Probes& probes, const Placement& hosts,
                                        Findings& findings) {
  const Software& own = findings.machine.software;
  findings.spans_hosts = hosts.size() > 1;
  std::vector<int> gpus;
  detail::LinkMode mode = detail::LinkMode::direct;
  for (const Host& host : hosts) {
    fmt::print(stderr, "testing: {}\n", host.name);
    const ProbeResult result = probes.run("describe-host", {{host.name, 1}});
    Check check{.name = host.name};
    if (!result.child.succeeded) {
      check.detail = result.failure();
      check.remedy = fmt::format(
          "Check that `ssh {}` needs no password, and that Lockstep and Open MPI are at the same "
          "paths there.",
          host.name);
    } else {
      const auto libtorch = result.facts.at("libtorch").get<std::string>();
      const auto mpi = result.facts.at("mpi").get<std::string>();
      const auto count = static_cast<int>(result.facts.at("uuids").size());
      mode = std::max(mode, result.facts.value("rung", detail::LinkMode::no_p2p));
      check.ok = libtorch == own.libtorch && mpi == own.mpi;
      check.detail = fmt::format("{} GPUs, LibTorch {}, {}", count, libtorch, mpi);
      if (check.ok)
        gpus.push_back(count);
      else
        check.remedy = "Install the same versions on every host.";
    }
    findings.checks.push_back(std::move(check));
  }
  if (gpus.size() < hosts.size()) return std::nullopt;
  return HostsSurvey{std::ranges::min(gpus), mode};
}

}  // namespace lockstep::launch
