#pragma once

#include <string_view>

namespace lockstep::launch {

/// Does one of the doctor's tasks, and prints what it finds as lines of JSON. Before each stage it
/// prints `{"stage": ...}`, so that a hang can be placed. Throws if a check fails.
///
///   describe       alone: the versions, and the UUIDs of the GPUs
///   describe-host  the same, and the rung of this host's link plan
///   copies         alone: direct copies between each pair of GPUs, each way
///   link           on ranks: the rung of LOCKSTEP_LINK; collectives, training and bandwidth
void probe(std::string_view task);

}  // namespace lockstep::launch
