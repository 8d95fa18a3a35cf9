#include "comm/src/backends/reduction.h"

#include <algorithm>
#include <array>
#include <complex>
#include <cstdint>
#include <type_traits>

#include "comm/src/backends/vector_sum.h"

namespace lockstep::detail {
namespace {

/// The type that arithmetic on `T` is done in. Unsigned integers wrap where signed ones overflow.
template <class T>
using Arithmetic =
    std::conditional_t<std::is_integral_v<T>,
                       std::conditional_t<sizeof(T) <= 4, std::uint32_t, std::uint64_t>,
                       std::conditional_t<sizeof(T) == 2, float, T>>;

/// The type that `T` is compared in.
template <class T>
using Ordered = std::conditional_t<std::is_integral_v<T>, T, Arithmetic<T>>;

/// Folds in blocks that stay in the L1 cache, with simple loops that compilers vectorise.
template <class T, class Wide, class Combine>
void fold(const Targets& targets, const Sources& sources, std::size_t count, bool average,
          Combine combine) {
  constexpr std::size_t kBlock = 512;
  std::array<Wide, kBlock> block;
  for (std::size_t start = 0; start < count; start += kBlock) {
    const std::size_t length = std::min(kBlock, count - start);
    const auto source = [&](std::size_t s) {
      return reinterpret_cast<const T*>(sources[s]) + start;
    };
    std::copy_n(source(0), length, block.begin());
    for (std::size_t s = 1; s < sources.size(); ++s) {
      std::transform(block.begin(), block.begin() + length, source(s), block.begin(), combine);
    }
    if constexpr (!std::is_integral_v<T>) {
      const auto divisor = static_cast<decltype(std::abs(Wide{}))>(sources.size());
      for (std::size_t i = 0; average && i < length; ++i) block[i] /= divisor;
    }
    for (std::byte* target : targets) {
      std::copy_n(block.begin(), length, reinterpret_cast<T*>(target) + start);
    }
  }
}

template <class T>
void reduce_as(const Targets& targets, const Sources& sources, std::size_t bytes, Reduce op) {
  using A = Arithmetic<T>;
  using O = Ordered<T>;
  const std::size_t count = bytes / sizeof(T);
  if (op == Reduce::sum || op == Reduce::mean) {
    if constexpr (std::is_floating_point_v<T>) {
      if (op == Reduce::sum) return vector_sum(targets, sources, count, std::is_same_v<T, double>);
    }
    fold<T, A>(targets, sources, count, op == Reduce::mean, [](A a, A b) { return a + b; });
  } else if (op == Reduce::product) {
    fold<T, A>(targets, sources, count, false, [](A a, A b) { return a * b; });
  } else if constexpr (std::totally_ordered<O>) {
    // `b != b` finds NaN, which wins.
    // NOLINTBEGIN(misc-redundant-expression)
    if (op == Reduce::min) {
      fold<T, O>(targets, sources, count, false, [](O a, O b) { return b < a || b != b ? b : a; });
    } else {
      fold<T, O>(targets, sources, count, false, [](O a, O b) { return b > a || b != b ? b : a; });
    }
    // NOLINTEND(misc-redundant-expression)
  }
}

using Kernel = void (*)(const Targets&, const Sources&, std::size_t, Reduce);

Kernel kernel_for(c10::ScalarType dtype) {
  // clang-format off
  switch (dtype) {
    case c10::kBool:
    case c10::kByte: return reduce_as<std::uint8_t>;
    case c10::kChar: return reduce_as<std::int8_t>;
    case c10::kShort: return reduce_as<std::int16_t>;
    case c10::kInt: return reduce_as<std::int32_t>;
    case c10::kLong: return reduce_as<std::int64_t>;
    case c10::kUInt16: return reduce_as<std::uint16_t>;
    case c10::kUInt32: return reduce_as<std::uint32_t>;
    case c10::kUInt64: return reduce_as<std::uint64_t>;
    case c10::kHalf: return reduce_as<c10::Half>;
    case c10::kBFloat16: return reduce_as<c10::BFloat16>;
    case c10::kFloat: return reduce_as<float>;
    case c10::kDouble: return reduce_as<double>;
    case c10::kComplexFloat: return reduce_as<std::complex<float>>;
    case c10::kComplexDouble: return reduce_as<std::complex<double>>;
    default: return nullptr;
  }
  // clang-format on
}

}  // namespace

bool can_reduce(c10::ScalarType dtype, Reduce op) {
  if (kernel_for(dtype) == nullptr) return false;
  if (op == Reduce::mean) return !c10::isIntegralType(dtype, /*includeBool=*/true);
  return !c10::isComplexType(dtype) || op == Reduce::sum || op == Reduce::product;
}

void reduce_buffers(const Targets& targets, const Sources& sources, std::size_t bytes,
                    c10::ScalarType dtype, Reduce op) {
  kernel_for(dtype)(targets, sources, bytes, dtype == c10::kBool ? logical_form(op) : op);
}

}  // namespace lockstep::detail
