#include "comm/internal/launcher/cores.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

namespace lockstep::detail {

std::string own_host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::uint64_t machine_key() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  return std::hash<std::string>{}(own_host_name() + boot);
}

cpu_set_t allowed_cores() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) CPU_SET(0, &cores);
  return cores;
}

std::optional<double> cpu_quota() {
  // The file reads "max 100000" where there is no limit.
  std::ifstream file("/sys/fs/cgroup/cpu.max");
  double allowance = 0;
  double period = 0;
  if (file >> allowance >> period && period > 0) return allowance / period;
  return std::nullopt;
}

double core_share(const cpu_set_t& own, std::span<const cpu_set_t> all,
                  std::optional<double> quota) {
  double share = 0;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &own)) continue;
    const auto rivals =
        std::ranges::count_if(all, [core](const cpu_set_t& set) { return CPU_ISSET(core, &set); });
    share += 1.0 / static_cast<double>(rivals);
  }
  if (quota) share = std::min(share, *quota / static_cast<double>(all.size()));
  // Six sixths may add up to just under one.
  return share + 1e-9;
}

}  // namespace lockstep::detail
