#pragma once

#include <string>
#include <vector>

#include "comm/internal/launcher/cores.h"

namespace lockstep::launch {

using detail::own_host_name;

inline constexpr int kMostRanks = 1 << 20;

/// Where a job's ranks go, as the command line says it. A count of 0 is one that was not given.
struct PlacementOptions {
  int ranks = 0;
  int ranks_per_host = 0;
  /// "a:2,b:1", with or without the counts.
  std::string hosts = "localhost";
  /// A file with a line for each host: "a slots=2", "a:2" or "a".
  std::string hostfile{};
};

struct Host {
  std::string name;
  int ranks = 0;
};

/// Hosts in the order of their ranks.
using Placement = std::vector<Host>;

/// Gives each host its ranks, and leaves out those that get none. A host has `usual_ranks` where
/// nothing says how many. Throws, in one line, if the options are malformed or contradict each
/// other.
Placement place_ranks(const PlacementOptions& options, int usual_ranks);

int count_ranks(const Placement& placement);

/// Whether all the ranks are on this machine.
bool is_local(const Placement& placement);

}  // namespace lockstep::launch
