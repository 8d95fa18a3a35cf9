#include "comm/src/backends/vector_sum.h"

#include <array>

// Highway compiles this file once for each instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/src/backends/vector_sum.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Outputs = std::span<std::byte* const>;
using Inputs = std::span<const std::byte* const>;

/// With arrays in place of spans, the inner loops unroll and the pointers stay in registers.
template <class T, class Targets, class Sources>
void sum(Targets targets, Sources sources, std::size_t count) {
  const hn::ScalableTag<T> tag;
  const std::size_t lanes = hn::Lanes(tag);
  const auto source = [&](std::size_t s) { return reinterpret_cast<const T*>(sources[s]); };
  std::size_t i = 0;
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    auto low = hn::LoadU(tag, source(0) + i);
    auto high = hn::LoadU(tag, source(0) + i + lanes);
    for (std::size_t s = 1; s < sources.size(); ++s) {
      low = hn::Add(low, hn::LoadU(tag, source(s) + i));
      high = hn::Add(high, hn::LoadU(tag, source(s) + i + lanes));
    }
    for (std::byte* target : targets) {
      hn::StoreU(low, tag, reinterpret_cast<T*>(target) + i);
      hn::StoreU(high, tag, reinterpret_cast<T*>(target) + i + lanes);
    }
  }
  for (; i < count; ++i) {
    T total = source(0)[i];
    for (std::size_t s = 1; s < sources.size(); ++s) total += source(s)[i];
    for (std::byte* target : targets) reinterpret_cast<T*>(target)[i] = total;
  }
}

template <class T>
void sum_any(Outputs targets, Inputs sources, std::size_t count) {
  if (sources.size() == 2 && targets.size() == 2) {
    sum<T>(std::array{targets[0], targets[1]}, std::array{sources[0], sources[1]}, count);
  } else {
    sum<T>(targets, sources, count);
  }
}

void sum_reals(Outputs targets, Inputs sources, std::size_t count, bool of_doubles) {
  (of_doubles ? sum_any<double> : sum_any<float>)(targets, sources, count);
}

}  // namespace lockstep::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail {

HWY_EXPORT(sum_reals);

void vector_sum(std::span<std::byte* const> targets, std::span<const std::byte* const> sources,
                std::size_t count, bool of_doubles) {
  HWY_DYNAMIC_DISPATCH(sum_reals)(targets, sources, count, of_doubles);
}

}  // namespace lockstep::detail
#endif
