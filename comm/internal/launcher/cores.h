#pragma once

#include <sched.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace lockstep::detail {

std::string own_host_name();

/// Equal for the processes of one machine.
std::uint64_t machine_key();

/// The cores that this process may run on.
cpu_set_t allowed_cores();

/// How many cores' worth of time the container may use, where it is limited.
std::optional<double> cpu_quota();

/// A rank's share of its machine's cores: each core that it may run on counts as split among the
/// ranks that may. Below 1 where ranks outnumber cores. `all` includes `own`.
double core_share(const cpu_set_t& own, std::span<const cpu_set_t> all,
                  std::optional<double> quota);

}  // namespace lockstep::detail
