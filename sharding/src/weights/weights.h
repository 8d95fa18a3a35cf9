#pragma once

#include <lockstep/weights.h>

#include "sharding/src/checkpoint/safetensors.h"

namespace lockstep::detail {

/// The public functions of these names, for any front end.
void load_weights(const std::filesystem::path& path, const ModelView& model, const Group& ranks,
                  const LoadWeightsOptions& options, CallSite site);
/// Every rank calls `gather`, if it is set, for each tensor in the same order.
void save_weights(const std::filesystem::path& path, const ModelView& model, const Group& ranks,
                  const SaveWeightsOptions& options, CallSite site,
                  const GatherWhole& gather = nullptr);

}  // namespace lockstep::detail
