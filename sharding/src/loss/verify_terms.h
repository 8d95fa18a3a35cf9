#pragma once

#include "sharding/src/loss/terms.h"

namespace lockstep::detail {

/// Whether a mean's factor may equal its count. If it is that count, the mean is really a sum.
enum class Multipliers { checked, trusted };

/// The checks that are slow or wait for the device, and so run once for each form of loss. Throws
/// if a term is not what it seemed. Returns a hash of the factors that the ranks must agree on, and
/// that `LossTerms` could not read without waiting; 0 if there are none.
[[nodiscard]] std::uint64_t verify_terms(const LossTerms& terms,
                                         std::span<const NamedTensor> parameters,
                                         Multipliers treatment, const at::Tensor& targets = {});

}  // namespace lockstep::detail
