#include "comm/src/transport/vector_sum.h"

// Highway compiles this file once for each instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/src/transport/vector_sum.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Outputs = std::span<std::byte* const>;
using Inputs = std::span<const std::byte* const>;

template <class T>
void sum(Outputs targets, Inputs sources, std::size_t count) {
  const hn::ScalableTag<T> tag;
  const std::size_t lanes = hn::Lanes(tag);
  const T* const first = reinterpret_cast<const T*>(sources.front());
  const Inputs rest = sources.subspan(1);
  std::size_t i = 0;
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    auto low = hn::LoadU(tag, first + i);
    auto high = hn::LoadU(tag, first + i + lanes);
    for (const std::byte* source : rest) {
      low = hn::Add(low, hn::LoadU(tag, reinterpret_cast<const T*>(source) + i));
      high = hn::Add(high, hn::LoadU(tag, reinterpret_cast<const T*>(source) + i + lanes));
    }
    for (std::byte* target : targets) {
      hn::StoreU(low, tag, reinterpret_cast<T*>(target) + i);
      hn::StoreU(high, tag, reinterpret_cast<T*>(target) + i + lanes);
    }
  }
  for (; i < count; ++i) {
    T total = first[i];
    for (const std::byte* source : rest) total += reinterpret_cast<const T*>(source)[i];
    for (std::byte* target : targets) reinterpret_cast<T*>(target)[i] = total;
  }
}

void sum_floats(Outputs targets, Inputs sources, std::size_t count) {
  sum<float>(targets, sources, count);
}

void sum_doubles(Outputs targets, Inputs sources, std::size_t count) {
  sum<double>(targets, sources, count);
}

}  // namespace lockstep::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail {

HWY_EXPORT(sum_floats);
HWY_EXPORT(sum_doubles);

template <>
void vector_sum<float>(std::span<std::byte* const> targets,
                       std::span<const std::byte* const> sources, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(sum_floats)(targets, sources, count);
}

template <>
void vector_sum<double>(std::span<std::byte* const> targets,
                        std::span<const std::byte* const> sources, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(sum_doubles)(targets, sources, count);
}

}  // namespace lockstep::detail
#endif
