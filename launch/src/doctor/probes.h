#pragma once

#include <chrono>
#include <string>

#include <nlohmann/json.hpp>

#include "comm/internal/launcher/link_mode.h"
#include "launch/src/doctor/child.h"
#include "launch/src/mpi/mpirun.h"

namespace lockstep::launch {

/// What a probe said before it ended, or was ended.
struct ProbeResult {
  ChildResult child;
  /// Its lines of JSON, merged.
  nlohmann::json facts = nlohmann::json::object();

  /// For a probe that did not succeed: the stage that it had reached, and what happened there.
  [[nodiscard]] std::string failure() const;
};

/// Starts the probe program, anew for each question: NCCL reads its settings once a process.
struct Probes {
  Arguments program;
  std::chrono::seconds deadline;

  /// Runs a task of ranks/probe.cpp on these ranks; for none, alone.
  [[nodiscard]] ProbeResult run(const std::string& task, const Placement& ranks = {},
                                const detail::Settings& environment = {}) const;
};

}  // namespace lockstep::launch
