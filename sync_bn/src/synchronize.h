#pragma once

#include "sync_bn/src/discovery.h"

namespace lockstep::detail {

/// Collective. `synchronize_batch_norm`, for the layers that a front end has found. `problem` is
/// why it refuses the model, if it does.
std::vector<std::string> synchronize_layers(const std::vector<FoundLayer>& layers,
                                            const Group& ranks, CallSite site,
                                            std::string problem = {});

/// Collective. The same for `average_running_statistics`.
void average_layers(const std::vector<FoundLayer>& layers, const Group& ranks, CallSite site);

}  // namespace lockstep::detail
