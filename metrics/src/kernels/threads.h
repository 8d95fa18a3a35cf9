#pragma once

#include <cstdint>
#include <functional>

namespace lockstep::detail {

/// Calls `work(first, last)` for parts of 0 to `count` on LibTorch's threads, with no part shorter
/// than `grain`.
void in_parallel(std::int64_t count, std::int64_t grain,
                 const std::function<void(std::int64_t, std::int64_t)>& work);

}  // namespace lockstep::detail
