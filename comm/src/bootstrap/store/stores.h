#pragma once

#include <lockstep/store.h>

#include "comm/src/bootstrap/bootstrap.h"
#include "comm/src/bootstrap/launcher_info.h"

namespace lockstep::detail {

/// How ranks that are not MPI's find each other.
struct Rendezvous {
  /// May block for good.
  std::function<Store()> connect;
  /// Tells this job's keys from those of others in the store.
  std::string prefix{};
  /// A file that rank 0 removes once the ranks have met; empty for none.
  std::string scratch_file{};
  /// It is that of `lockstep run`.
  bool is_launchers = false;

  /// The one that the launcher of `info` offers.
  static Rendezvous of(const LauncherInfo& info);
};

/// Collective. Returns all the ranks. Those of one machine have to share memory, and then no longer
/// need the store. Those of several go on using it, and are refused unless they
/// `may_span_machines`.
Bootstrap join_by_store(const Rendezvous& rendezvous, int rank, int size,
                        const Bootstrap::Deadline& deadline, bool may_span_machines);

}  // namespace lockstep::detail
