#pragma once

#include <functional>
#include <optional>

#include "sharding/src/loss/graph.h"

// What the nodes of PyTorch's sums, means and loss functions remember of their inputs.

namespace lockstep::detail {

/// A number that may be on a GPU, where the host does not wait for it.
struct Amount {
  /// Reads a tensor that is on the CPU.
  static Amount of(const at::Tensor& tensor);
  /// Waits for the device.
  [[nodiscard]] double read() const {
    return on_device.defined() ? on_device.item<double>() : on_host;
  }
  [[nodiscard]] at::Tensor as_double_on(at::Device device) const;

  double on_host = 0;
  at::Tensor on_device{};
};

/// A node that reduces a tensor to one number.
struct Reduction {
  bool is_mean;
  /// Of the tensor that it reduces.
  at::DimVector shape;
  /// What a mean divides by, or a sum would.
  Amount count;
  /// Computes its result again. Most nodes do not keep enough for that.
  std::function<at::Tensor()> evaluate{};
};

/// Nothing for any other node. The result of `node` must have one element.
std::optional<Reduction> reduction_of(const Node& node);

/// The number of elements that a mask leaves in the sum that `node` takes. Undefined if the graph
/// shows no mask.
at::Tensor count_unmasked(const Node& node);

/// The operands without a gradient by which the elements are scaled just before `node` adds them.
struct InnerFactors {
  std::vector<at::Tensor> multipliers;
  std::vector<at::Tensor> divisors;
};
InnerFactors inner_factors_of(const Node& node);

/// Whether the sum that `node` takes, over `divisor`, is `kl_div` with batchmean or `cross_entropy`
/// with soft labels. `is_by_aten` says that the division did not come from Python's operator.
bool is_mean_over_distributions(const Node& node, double divisor, bool is_by_aten);

}  // namespace lockstep::detail
