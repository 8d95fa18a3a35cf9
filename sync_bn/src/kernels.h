#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

// The arithmetic of a synchronised layer. Ranks on different kinds of device exchange the same
// rows.

namespace lockstep::detail {

struct NormSettings {
  double momentum = 0;
  double eps = 0;
};

/// Either may be undefined.
struct RunningStatistics {
  at::Tensor mean;
  at::Tensor variance;
};

/// For each channel, over the whole group.
struct Statistics {
  at::Tensor mean;
  /// 1 / sqrt(variance + eps).
  at::Tensor invstd;
};

/// Over this rank's rows, for each channel.
struct GradientSums {
  at::Tensor dy;
  /// Of dy · (x - mean).
  at::Tensor dy_centred;
  /// Of dy · x̂. Undefined for a layer without a weight.
  at::Tensor of_weight;
};

/// What a rank sends forward: the C means of its input, the C biased variances and the count.
at::Tensor local_row(const at::Tensor& input, at::ScalarType dtype);

struct RowParts {
  /// Of one row, or of a matrix of them.
  explicit RowParts(const at::Tensor& rows);

  at::Tensor means;
  at::Tensor variances;
  /// With a last dimension of one.
  at::Tensor counts;
};

/// From the group's mean and biased variance in double. Updates `running`.
Statistics finish_statistics(const at::Tensor& mean, const at::Tensor& variance, std::int64_t count,
                             const NormSettings& settings, const RunningStatistics& running);

/// No input is empty. `weight` and `bias` may be undefined, and `count` is that of the group.
class NormKernels {
 public:
  static const NormKernels& of(at::Device device, std::int64_t count);

  virtual ~NormKernels() = default;

  /// Merges the ranks' rows, of which the first has a count, and updates `running`.
  [[nodiscard]] virtual Statistics merge(const at::Tensor& rows, std::int64_t count,
                                         const NormSettings& settings,
                                         const RunningStatistics& running) const = 0;

  [[nodiscard]] virtual at::Tensor normalize(const at::Tensor& input, const at::Tensor& weight,
                                             const at::Tensor& bias,
                                             const Statistics& statistics) const = 0;

  [[nodiscard]] virtual GradientSums sum_gradient(const at::Tensor& dy, const at::Tensor& input,
                                                  const at::Tensor& weight,
                                                  const Statistics& statistics) const = 0;

  /// `sums` has the group's sums of `dy` and of `dy_centred` as its rows.
  [[nodiscard]] virtual at::Tensor input_gradient(const at::Tensor& dy, const at::Tensor& input,
                                                  const at::Tensor& weight,
                                                  const Statistics& statistics,
                                                  const at::Tensor& sums,
                                                  std::int64_t count) const = 0;
};

/// For any device. The passes over the input are LibTorch's plain batch-norm kernels, so they are
/// as fast as those and keep their memory formats. The host works out the channels' values, in
/// double: as operators, those few sums would take twice as long as the passes of a small layer.
const NormKernels& portable_kernels();

}  // namespace lockstep::detail
