#pragma once

#include <cstddef>

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>

#include <lockstep/reduce.h>

namespace lockstep::detail {

// Two allocations would be a tenth of the time of a small all_reduce.
using Sources = c10::SmallVector<const std::byte*, 8>;
using Targets = c10::SmallVector<std::byte*, 8>;

/// Whether `op` is defined for `dtype`.
bool can_reduce(c10::ScalarType dtype, Reduce op);

/// The operation on zeros and ones that `op` means for bool.
inline Reduce logical_form(Reduce op) {
  return op == Reduce::sum || op == Reduce::max ? Reduce::max : Reduce::min;
}

/// For a back end that only sums: the operation that `op` is before any division.
inline Reduce undivided(Reduce op) {
  return op == Reduce::mean ? Reduce::sum : op;
}

/// Combines the sources element by element, first to last, and writes the result to every target.
/// All have `bytes` bytes, and a target may be one of the sources.
void reduce_buffers(const Targets& targets, const Sources& sources, std::size_t bytes,
                    c10::ScalarType dtype, Reduce op);

}  // namespace lockstep::detail
