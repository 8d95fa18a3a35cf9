#pragma once

#include <cstddef>
#include <span>

namespace lockstep::detail {

/// The sum that gradients take, in one pass with the widest vectors that this CPU has. Adds the
/// sources first to last; a target may be one of them. The elements are floats or doubles.
void vector_sum(std::span<std::byte* const> targets, std::span<const std::byte* const> sources,
                std::size_t count, bool of_doubles);

}  // namespace lockstep::detail
