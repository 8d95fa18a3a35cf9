#pragma once

#include <set>

#include <lockstep/weights.h>

#include "sharding/src/model/model_view.h"

namespace lockstep::detail {

/// See `lockstep.offload` in Python.
struct OffloadOptions {
  std::optional<std::filesystem::path> weights{};
  std::optional<at::ScalarType> dtype{};
  std::optional<std::int64_t> max_device_bytes{};
  /// The names of the parameters that stay ordinary, and of the tensors that `dtype` leaves out.
  std::set<std::string> exclude{};
  std::set<std::string> in_float32{};
  /// What the machine, and a container, leave to this process.
  std::int64_t free_host_bytes = 0;
};

/// Collective. Moves a model's frozen parameters into a store, and returns those parameters. Gives
/// the other tensors their values from the files, and their type. An error changes nothing.
std::vector<at::Tensor> offload_model(const ModelView& model, CheckedGroup& group,
                                      const OffloadOptions& options,
                                      const LoadWeightsOptions& naming, CallSite site);

}  // namespace lockstep::detail
