#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <lockstep/reduce.h>

namespace lockstep::testing {

/// The arguments of a random collective. Every rank draws the same case, and can work out from it
/// what each rank holds, and so what the answer must be.
struct TensorCase {
  enum class Layout { plain, transposed, gapped, conjugated, expanded };

  at::ScalarType dtype;
  std::vector<std::int64_t> shape;
  /// One that `dtype` allows.
  Reduce op;
  int root;
  std::uint64_t seed;
  /// This rank's own choices.
  Layout layout;
  at::Device device;

  /// Within a property. An `overwritten` tensor is never expanded.
  static TensorCase draw(bool overwritten = false);

  /// What `rank` holds, in a plain host tensor.
  [[nodiscard]] at::Tensor values(int rank, at::IntArrayRef of_shape) const;
  [[nodiscard]] at::Tensor values(int rank) const { return values(rank, shape); }
  /// Every rank's values, stacked.
  [[nodiscard]] at::Tensor all_values(at::IntArrayRef of_shape) const;
  /// `values` as this rank passes them: in its layout, on its device.
  [[nodiscard]] at::Tensor arrange(const at::Tensor& values) const;

  /// The shape with a first dimension for the ranks.
  [[nodiscard]] std::vector<std::int64_t> parts_shape() const;

  /// Whether `actual` is the reduction of `stacked` along its first dimension, on `device`.
  [[nodiscard]] ::testing::AssertionResult reduces(const at::Tensor& actual,
                                                   const at::Tensor& stacked) const;
  /// Whether `actual` is exactly `expected`, on `device`.
  [[nodiscard]] ::testing::AssertionResult equals(const at::Tensor& actual,
                                                  const at::Tensor& expected) const;
};

}  // namespace lockstep::testing
