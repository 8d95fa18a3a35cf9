#pragma once

#include "sharding/src/weights/matching.h"

namespace lockstep::detail {

/// Lists how a model and a file differ, with the `ignore` and `rename` that would load the rest.
std::string explain_differences(const ModelView& model, const WeightFiles& files,
                                const LoadWeightsOptions& options, const Matching& matching,
                                const std::vector<std::string>& misfits);

}  // namespace lockstep::detail
