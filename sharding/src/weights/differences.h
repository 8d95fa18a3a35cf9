#pragma once

#include "sharding/src/weights/matching.h"

namespace lockstep::detail {

/// Lists how a model and a file differ, with the `ignore` and `rename` that would load the rest.
std::string explain_differences(const ModelView& model, const WeightFiles& files,
                                const LoadWeightsOptions& options, const Matching& matching,
                                const std::vector<std::string>& misfits);

/// Collective. Runs `compare`, which opens the files and returns their differences from the model,
/// if any. Throws on every rank for those, or for a damaged file.
void require_fitting_files(CheckedGroup& group, CollectiveCall& call,
                           const std::function<std::string()>& compare);

}  // namespace lockstep::detail
