#include "tests/comm/tensor_cases.h"

#include <limits>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <rapidcheck.h>

#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

template <class T>
T draw_from(const std::vector<T>& choices) {
  return choices[testing::draw(0, static_cast<int>(choices.size()) - 1)];
}

std::vector<std::int64_t> draw_shape() {
  // One in five crosses the sizes at which transports change their method.
  if (testing::draw(0, 4) == 4) return {testing::draw(1, 3), testing::draw(500, 40'000)};
  std::vector<std::int64_t> shape(testing::draw(0, 4));
  for (std::int64_t& extent : shape) extent = testing::draw(0, 9) == 9 ? 0 : testing::draw(1, 6);
  return shape;
}

std::vector<Reduce> reductions_of(at::ScalarType dtype) {
  std::vector ops{Reduce::sum, Reduce::product};
  if (!at::isComplexType(dtype)) ops.insert(ops.end(), {Reduce::min, Reduce::max});
  if (!at::isIntegralType(dtype, /*includeBool=*/true)) ops.push_back(Reduce::mean);
  return ops;
}

}  // namespace

TensorCase TensorCase::draw(bool overwritten) {
  const auto dtype =
      draw_from<at::ScalarType>({at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kBool,
                                 at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kUInt16,
                                 at::kUInt32, at::kUInt64, at::kComplexFloat, at::kComplexDouble});
  std::vector<Layout> layouts(ranks());
  for (Layout& layout : layouts)
    layout = static_cast<Layout>(testing::draw(0, overwritten ? 3 : 4));
  // In one case in four, one rank's tensor is on the host whatever the others' are.
  const bool on_host = testing::draw(0, 4 * ranks() - 1) == rank();
  return {.dtype = dtype,
          .shape = draw_shape(),
          .op = draw_from(reductions_of(dtype)),
          .root = testing::draw(0, ranks() - 1),
          .seed = static_cast<std::uint64_t>(testing::draw(0, 1 << 20)),
          .layout = layouts[rank()],
          .device = on_host ? at::kCPU : testing::device()};
}

at::Tensor TensorCase::values(int rank, at::IntArrayRef of_shape) const {
  const at::Generator generator = at::detail::createCPUGenerator(seed * 64 + rank);
  if (dtype == at::kBool) return at::randint(2, of_shape, generator).to(dtype);
  if (at::isIntegralType(dtype, /*includeBool=*/false)) {
    const int low = at::isSignedType(dtype) ? -120 : 0;
    return at::randint(low, 120, of_shape, generator, at::kLong).to(dtype);
  }
  if (at::isComplexType(dtype)) return at::randn(of_shape, generator, dtype);
  at::Tensor numbers = at::randn(of_shape, generator, at::kDouble);
  numbers.masked_fill_(numbers > 2, std::numeric_limits<double>::quiet_NaN());
  return numbers.to(dtype);
}

at::Tensor TensorCase::all_values(at::IntArrayRef of_shape) const {
  std::vector<at::Tensor> each;
  each.reserve(ranks());
  for (int rank = 0; rank < ranks(); ++rank) each.push_back(values(rank, of_shape));
  return at::stack(each);
}

at::Tensor TensorCase::arrange(const at::Tensor& values) const {
  if (layout == Layout::conjugated && values.is_complex())
    return values.conj_physical().to(device).conj();
  if (layout == Layout::transposed && values.dim() > 1) {
    return values.transpose(0, -1).contiguous().to(device).transpose(0, -1);
  }
  if (layout == Layout::gapped) return at::stack({values, values}, -1).to(device).select(-1, 1);
  if (layout == Layout::expanded) {
    // The values stay as they are, under a stride of 0 wherever the extent is 1.
    const at::Tensor copy = values.to(device, dtype, false, /*copy=*/true);
    std::vector<std::int64_t> strides = copy.strides().vec();
    for (std::int64_t d = 0; d < copy.dim(); ++d) strides[d] *= copy.size(d) == 1 ? 0 : 1;
    return copy.as_strided(copy.sizes(), strides);
  }
  return values.to(device, dtype, false, /*copy=*/true);
}

std::vector<std::int64_t> TensorCase::parts_shape() const {
  std::vector<std::int64_t> result{ranks()};
  result.insert(result.end(), shape.begin(), shape.end());
  return result;
}

::testing::AssertionResult TensorCase::reduces(const at::Tensor& actual,
                                               const at::Tensor& stacked) const {
  const bool exact = at::isIntegralType(dtype, /*includeBool=*/true);
  const at::Tensor wide = stacked.to(exact                  ? at::kLong
                                     : stacked.is_complex() ? at::kComplexDouble
                                                            : at::kDouble);
  const at::Tensor expected = op == Reduce::sum       ? wide.sum(0)
                              : op == Reduce::mean    ? wide.mean(0)
                              : op == Reduce::product ? wide.prod(0)
                              : op == Reduce::min     ? wide.amin(0)
                                                      : wide.amax(0);
  if (actual.device() != device)
    return ::testing::AssertionFailure() << "it is on " << actual.device();
  const bool is_double = c10::toRealValueType(dtype) == at::kDouble;
  const double rounding = dtype == at::kBFloat16 ? 0x1p-7 : dtype == at::kHalf ? 0x1p-10 : 0;
  const double noise = is_double ? 1e-14 : 1e-5;
  return same(actual, expected.to(dtype), noise, rounding + noise);
}

::testing::AssertionResult TensorCase::equals(const at::Tensor& actual,
                                              const at::Tensor& expected) const {
  if (actual.defined() && actual.device() != device) {
    return ::testing::AssertionFailure() << "it is on " << actual.device();
  }
  return same(actual, expected);
}

}  // namespace lockstep::testing
