#pragma once

#include <span>
#include <vector>

#include "sharding/src/weights/weight_files.h"

namespace lockstep::detail {

/// A frozen weight on its way into the store. See Note [Offloaded weights].
struct StoredWeight {
  std::string name;
  /// The model's tensor.
  at::Tensor tensor;
  /// A meta tensor with the type and the strides that the weight is to have.
  at::Tensor layout;
  /// Its values under each of its names in the files. Without any, it keeps the values that it has.
  std::vector<WeightFiles::Source> sources{};
};

/// The host memory that the store of `weights` takes.
std::int64_t store_bytes(std::span<const StoredWeight> weights);

/// Collective. Makes a store on each machine of `group`, and returns the weights in it. The ranks
/// of a machine read the files together. Values that are not in files are the first rank's.
std::vector<at::Tensor> fill_store(CheckedGroup& group, CollectiveCall call,
                                   std::span<const StoredWeight> weights);

}  // namespace lockstep::detail
