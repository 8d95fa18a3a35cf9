#include "launch/src/doctor/report.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace lockstep::launch {
namespace {

using namespace detail;

/// What the driver knows of a GPU that LibTorch sees.
Gpu look_up(const Inventory& inventory, const std::string& uuid) {
  const int index = inventory.find(uuid);
  return index >= 0 ? inventory.gpus[index] : Gpu{.uuid = uuid, .name = "unknown"};
}

std::string_view path_name(const Inventory& inventory, const std::string& from,
                           const std::string& to) {
  if (from == to) return "-";
  const PeerPath path = inventory.path(from, to);
  return path == PeerPath::nvlink ? "NVLink" : path == PeerPath::p2p ? "P2P" : "host";
}

std::string machine_section(const Machine& machine) {
  const Inventory& inventory = machine.inventory;
  std::string text = "Machine\n";
  const auto row = [&](std::string_view name, const std::string& value) {
    text += fmt::format("  {:<11} {}\n", name, value);
  };
  row("driver", inventory.driver.empty()
                    ? "none"
                    : fmt::format("{}, for CUDA up to {}.{}", inventory.driver,
                                  inventory.driver_cuda / 1000, inventory.driver_cuda % 1000 / 10));
  row("CUDA", machine.software.cuda);
  row("NCCL", inventory.gpus.empty() ? "not in use" : describe_nccl(inventory.nccl));
  row("MPI", machine.software.mpi);
  row("LibTorch", machine.software.libtorch);
  row("cores", std::to_string(machine.cores));
  row("/dev/shm", fmt::format("{} MB free", inventory.free_shm_bytes >> 20));
  row("InfiniBand", inventory.has_infiniband ? "a port is active" : "no usable port");
  for (const std::string& hint : machine.hints) text += fmt::format("  {}\n", hint);
  return text;
}

std::string gpu_section(const Machine& machine) {
  const std::vector<std::string>& uuids = machine.uuids;
  if (uuids.empty()) return "\nGPUs\n  none\n";
  std::string text = "\nGPUs\n";
  for (std::size_t i = 0; i < uuids.size(); ++i) {
    const Gpu gpu = look_up(machine.inventory, uuids[i]);
    text += fmt::format("  {}  {}, {:.0f} GB, {}\n", i, gpu.name,
                        static_cast<double>(gpu.memory_bytes) / (1 << 30), gpu.uuid);
  }
  if (uuids.size() == 1) return text;

  text += "\nLinks, as the driver claims them\n   ";
  for (std::size_t to = 0; to < uuids.size(); ++to) text += fmt::format("{:>8}", to);
  for (std::size_t from = 0; from < uuids.size(); ++from) {
    text += fmt::format("\n{:>3}", from);
    for (const std::string& to : uuids)
      text += fmt::format("{:>8}", path_name(machine.inventory, uuids[from], to));
  }
  return text + '\n';
}

std::string check_section(const std::vector<Check>& checks) {
  std::string text = "\nChecks\n";
  for (const Check& check : checks) {
    text += fmt::format("  {:<5} {:<14} {}\n", check.ok ? "ok" : "FAIL", check.name, check.detail);
    if (!check.ok) text += fmt::format("        {}\n", check.remedy);
  }
  return text;
}

std::string comparison_section(const std::optional<Comparison>& both) {
  if (!both) return "";
  std::string text =
      fmt::format("\nall_reduce, in GB/s\n  {:>9}{:>9}{:>9}  used\n", "KiB", "NCCL", "staging");
  for (const auto& [bytes, seconds] : both->nccl) {
    const double gigabytes = static_cast<double>(bytes) / 1e9;
    text += fmt::format(
        "  {:>9}{:>9.2f}{:>9}  {}\n", bytes >> 10, gigabytes / seconds,
        both->staging.empty() ? "-" : fmt::format("{:.2f}", gigabytes / both->staging.at(bytes)),
        bytes >= both->staging_from.value_or(INT64_MAX) ? "staging" : "NCCL");
  }
  if (both->staging.empty()) text += fmt::format("  Staging failed in {}\n", both->failure);
  return text;
}

std::string conclusion(const Findings& findings) {
  if (!findings.link)
    return "\nNo way of joining the ranks works. Start with the last remedy above.\n";
  const WorkingLink& link = *findings.link;
  constexpr double kGradientBytes = 100e6 * sizeof(float);
  const bool is_multi_gpu =
      link.mode && (findings.machine.uuids.size() > 1 || findings.spans_hosts);
  std::string text = fmt::format(
      "\n{}; syncing 100M parameters takes about {:.0f} ms on {} ranks ({:.1f} GB/s).\n",
      is_multi_gpu ? "Multi-GPU works"
      : link.mode  ? "The one GPU works"
                   : "Training on the CPU works",
      kGradientBytes / link.bytes_per_second() * 1e3, link.ranks, link.bytes_per_second() / 1e9);
  if (link.mode) {
    text += fmt::format("The link is '{}': {}.\nWhy: {}.\n", name_of(*link.mode),
                        meaning_of(*link.mode), link.reason);
  }
  if (findings.copies_are_wrong) text += "But direct copies between GPUs are wrong: see above.\n";
  for (const std::string& note : findings.notes) text += note + '\n';
  if (!link.settings.empty()) text += "\nFor other launchers, such as torchrun:\n";
  for (const auto& [name, value] : link.settings)
    text += fmt::format("  export {}={}\n", name, value);
  return text;
}

}  // namespace

std::string report_text(const Findings& findings) {
  return machine_section(findings.machine) + gpu_section(findings.machine) +
         check_section(findings.checks) + comparison_section(findings.comparison) +
         conclusion(findings);
}

std::string report_json(const Findings& findings) {
  using Json = nlohmann::ordered_json;
  Json report{
      {"ok", findings.ok()}, {"gpus", Json::array()}, {"plan", nullptr}, {"checks", Json::array()}};
  for (const std::string& uuid : findings.machine.uuids) {
    const Gpu gpu = look_up(findings.machine.inventory, uuid);
    report["gpus"].push_back(
        {{"uuid", gpu.uuid}, {"name", gpu.name}, {"memory_bytes", gpu.memory_bytes}});
  }
  if (const auto& link = findings.link) {
    report["plan"] = {{"rung", link->mode ? name_of(*link->mode) : "host"},
                      {"reason", link->reason},
                      {"settings", link->settings},
                      {"bytes_per_second", link->bytes_per_second()}};
  }
  if (const auto& both = findings.comparison) {
    report["plan"]["staging_from_bytes"] = both->staging_from ? Json(*both->staging_from) : Json();
    for (const auto& [bytes, seconds] : both->nccl) {
      report["timings"].push_back(
          {{"bytes", bytes},
           {"nccl_seconds", seconds},
           {"staging_seconds", both->staging.empty() ? Json() : Json(both->staging.at(bytes))}});
    }
  }
  for (const Check& check : findings.checks) {
    report["checks"].push_back({{"name", check.name},
                                {"ok", check.ok},
                                {"detail", check.detail},
                                {"remedy", check.remedy}});
  }
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep::launch
