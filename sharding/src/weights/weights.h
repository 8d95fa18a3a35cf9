#pragma once

#include <lockstep/weights.h>

#include "sharding/src/model/model_view.h"

namespace lockstep::detail {

/// The public functions of these names, for any front end.
void load_weights(const std::filesystem::path& path, const ModelView& model, const Group& ranks,
                  const LoadWeightsOptions& options, CallSite site);
void save_weights(const std::filesystem::path& path, const ModelView& model, const Group& ranks,
                  const SaveWeightsOptions& options, CallSite site);

}  // namespace lockstep::detail
