#include "sync_bn/src/kernels.h"

#include <limits>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/batch_norm_backward_elemt.h>
#include <ATen/ops/batch_norm_backward_reduce.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/batch_norm_gather_stats_with_counts.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "comm/internal/tensors.h"

namespace lockstep::detail {
namespace {

/// In the type that LibTorch's kernels compute in for this input.
at::Tensor widened(const at::Tensor& values, const at::Tensor& input) {
  return values.defined() ? values.to(accumulation_type(input.scalar_type())) : values;
}

/// ATen's kernels for synchronised batch norm, which only CUDA has. Each is about one launch.
class CudaKernels final : public NormKernels {
 public:
  [[nodiscard]] Statistics merge(const at::Tensor& rows, std::int64_t /*count*/,
                                 const NormSettings& settings,
                                 const RunningStatistics& running) const override {
    // The kernel takes the counts in the type of the running statistics, which half could not hold.
    const bool converts =
        running.mean.defined() && running.mean.scalar_type() != rows.scalar_type();
    const std::vector stored{running.mean, running.variance};
    const std::vector exact =
        converts ? at::empty({2, running.mean.numel()}, rows.options()).unbind() : stored;
    if (converts) at::_foreach_copy_(exact, stored);
    const auto [means, variances, counts] = RowParts(rows);
    const auto [mean, invstd] = at::batch_norm_gather_stats_with_counts(
        rows, means, variances.add(settings.eps).rsqrt_(), exact[0], exact[1], settings.momentum,
        settings.eps, counts.squeeze(1));
    if (converts) at::_foreach_copy_(stored, exact);
    return {mean, invstd};
  }

  [[nodiscard]] at::Tensor normalize(const at::Tensor& input, const at::Tensor& weight,
                                     const at::Tensor& bias,
                                     const Statistics& statistics) const override {
    return at::batch_norm_elemt(input, as_parameter(weight, input), as_parameter(bias, input),
                                widened(statistics.mean, input), widened(statistics.invstd, input),
                                /*eps=*/0);
  }

  [[nodiscard]] GradientSums sum_gradient(const at::Tensor& dy, const at::Tensor& input,
                                          const at::Tensor& weight,
                                          const Statistics& statistics) const override {
    const auto [plain, centred, of_weight, unused] = at::batch_norm_backward_reduce(
        dy, input, widened(statistics.mean, input), widened(statistics.invstd, input),
        as_parameter(weight, input), /*input_g=*/true, /*weight_g=*/weight.defined(),
        /*bias_g=*/false);
    return {plain, centred, weight.defined() ? of_weight : at::Tensor()};
  }

  [[nodiscard]] at::Tensor input_gradient(const at::Tensor& dy, const at::Tensor& input,
                                          const at::Tensor& weight, const Statistics& statistics,
                                          const at::Tensor& sums,
                                          std::int64_t count) const override {
    const at::Tensor wide = widened(sums, input);
    return at::batch_norm_backward_elemt(dy, input, widened(statistics.mean, input),
                                         widened(statistics.invstd, input), widened(weight, input),
                                         wide[0], wide[1],
                                         at::full({1}, count, input.options().dtype(at::kInt)));
  }

 private:
  /// Most of the kernels take a parameter in the input's own type too.
  static at::Tensor as_parameter(const at::Tensor& values, const at::Tensor& input) {
    const bool fits = values.defined() && values.scalar_type() == input.scalar_type();
    return fits ? values : widened(values, input);
  }
};

}  // namespace

at::Tensor local_row(const at::Tensor& input, at::ScalarType dtype) {
  const std::int64_t channels = input.size(1);
  // The CPU kernel answers in the type of the running statistics that it is given.
  const at::Tensor scratch = input.is_cpu() && at::isReducedFloatingType(input.scalar_type())
                                 ? at::zeros({channels}, at::kFloat)
                                 : at::Tensor();
  const auto [mean, variance] = at::batch_norm_update_stats(input, scratch, scratch, 0);
  return at::cat({mean.to(dtype), variance.to(dtype),
                  at::full({1}, input.numel() / channels, input.options().dtype(dtype))});
}

RowParts::RowParts(const at::Tensor& rows)
    : means(rows.narrow(-1, 0, rows.size(-1) / 2)),
      variances(rows.narrow(-1, means.size(-1), means.size(-1))),
      counts(rows.narrow(-1, -1, 1)) {}

Statistics finish_statistics(const at::Tensor& mean, const at::Tensor& variance, std::int64_t count,
                             const NormSettings& settings, const RunningStatistics& running) {
  const auto blend = [&](const at::Tensor& statistic, const at::Tensor& value) {
    if (statistic.defined())
      statistic.copy_(statistic.to(at::kDouble).lerp(value, settings.momentum));
  };
  const auto values = static_cast<double>(count);
  blend(running.mean, mean);
  blend(running.variance, variance.mul(values / (values - 1)));
  return {mean, variance.add(settings.eps).rsqrt_()};
}

const NormKernels& NormKernels::of(at::Device device, std::int64_t count) {
  static const CudaKernels cuda;
  // CUDA's kernels count in 32 bits.
  if (device.is_cuda() && count <= std::numeric_limits<std::int32_t>::max()) return cuda;
  return portable_kernels();
}

}  // namespace lockstep::detail
