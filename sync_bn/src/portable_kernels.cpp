#include <algorithm>
#include <cmath>
#include <vector>

#include <ATen/Dispatch.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>

#include "comm/internal/tensors.h"
#include "sync_bn/src/kernels.h"

namespace lockstep::detail {
namespace {

/// A value for each channel.
using Channels = std::vector<double>;

Channels read_channels(const at::Tensor& tensor) {
  const at::Tensor host = tensor.is_cpu() && is_plain(tensor) ? tensor : tensor.cpu().contiguous();
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, host.scalar_type(), "batch_norm", [&] {
        return Channels(host.const_data_ptr<scalar_t>(),
                        host.const_data_ptr<scalar_t>() + host.numel());
      });
}

/// On the device of `input`, and in the type that LibTorch's kernels compute in for it.
at::Tensor channels_for(const at::Tensor& input, const Channels& values) {
  const at::Tensor host =
      at::detail::empty_cpu({std::ssize(values)}, accumulation_type(input.scalar_type()));
  AT_DISPATCH_FLOATING_TYPES(host.scalar_type(), "batch_norm",
                             [&] { std::ranges::copy(values, host.data_ptr<scalar_t>()); });
  return input.is_cpu() ? host : host.to(input.device());
}

/// Moves a running statistic, if there is one, towards `factor` times the `values`.
void blend_running(const at::Tensor& statistic, const Channels& values, double factor,
                   double momentum) {
  if (!statistic.defined()) return;
  Channels blended = read_channels(statistic);
  for (std::size_t c = 0; c < values.size(); ++c)
    blended[c] = (1 - momentum) * blended[c] + momentum * factor * values[c];
  statistic.copy_(channels_for(statistic, blended));
}

/// scale · (input - mean) + shift, in one pass.
at::Tensor affine(const at::Tensor& input, const Channels& mean, const Channels& scale,
                  const Channels& shift) {
  return std::get<0>(at::native_batch_norm(input, channels_for(input, scale),
                                           channels_for(input, shift), channels_for(input, mean),
                                           channels_for(input, Channels(mean.size(), 1)),
                                           /*training=*/false, /*momentum=*/0, /*eps=*/0));
}

Channels gain_of(const at::Tensor& weight, const Statistics& statistics) {
  Channels gain = read_channels(statistics.invstd);
  if (weight.defined())
    std::ranges::transform(gain, read_channels(weight), gain.begin(), std::multiplies());
  return gain;
}

class PortableKernels final : public NormKernels {
 public:
  /// Variances are merged as deviations from the common mean, and not as raw squares, which would
  /// cancel under a large mean.
  [[nodiscard]] Statistics merge(const at::Tensor& rows, std::int64_t count,
                                 const NormSettings& settings,
                                 const RunningStatistics& running) const override {
    const Channels all = read_channels(rows);
    const std::size_t channels = rows.size(1) / 2;
    const auto mean_over_ranks = [&](const auto& value_in) {
      Channels sums(channels);
      double total = 0;
      for (const double* row = all.data(); row != all.data() + all.size(); row += rows.size(1)) {
        total += row[2 * channels];
        for (std::size_t c = 0; c < channels; ++c) sums[c] += row[2 * channels] * value_in(row, c);
      }
      for (double& sum : sums) sum /= total;
      return sums;
    };
    const Channels mean = mean_over_ranks([](const double* row, std::size_t c) { return row[c]; });
    Channels spread = mean_over_ranks([&](const double* row, std::size_t c) {
      return (row[c] - mean[c]) * (row[c] - mean[c]) + row[channels + c];
    });
    const auto values = static_cast<double>(count);
    blend_running(running.mean, mean, 1, settings.momentum);
    blend_running(running.variance, spread, values / (values - 1), settings.momentum);
    for (double& each : spread) each = 1 / std::sqrt(each + settings.eps);
    return {channels_for(rows, mean), channels_for(rows, spread)};
  }

  [[nodiscard]] at::Tensor normalize(const at::Tensor& input, const at::Tensor& weight,
                                     const at::Tensor& bias,
                                     const Statistics& statistics) const override {
    return affine(input, read_channels(statistics.mean), gain_of(weight, statistics),
                  bias.defined() ? read_channels(bias) : Channels(input.size(1)));
  }

  [[nodiscard]] GradientSums sum_gradient(const at::Tensor& dy, const at::Tensor& input,
                                          const at::Tensor& weight,
                                          const Statistics& statistics) const override {
    const at::Tensor mean = channels_for(input, read_channels(statistics.mean));
    const at::Tensor ones = channels_for(input, Channels(input.size(1), 1));
    const auto [unused, centred, plain] = at::native_batch_norm_backward(
        dy, input, ones, {}, {}, mean, ones, /*train=*/true, /*eps=*/0, {false, true, true});
    return {plain, centred, weight.defined() ? centred.mul(statistics.invstd) : at::Tensor()};
  }

  /// gain · (dy - mean(dy) - x̂ · mean(dy · x̂)), with the means over the whole group.
  [[nodiscard]] at::Tensor input_gradient(const at::Tensor& dy, const at::Tensor& input,
                                          const at::Tensor& weight, const Statistics& statistics,
                                          const at::Tensor& sums,
                                          std::int64_t count) const override {
    const Channels gain = gain_of(weight, statistics);
    const Channels totals = read_channels(sums);
    Channels scale = read_channels(statistics.invstd);
    Channels shift(gain.size());
    for (std::size_t c = 0; c < gain.size(); ++c) {
      const double factor = -gain[c] / static_cast<double>(count);
      shift[c] = factor * totals[c];
      scale[c] *= scale[c] * factor * totals[gain.size() + c];
    }
    at::DimVector per_channel(input.dim(), 1);
    per_channel[1] = -1;
    return affine(input, read_channels(statistics.mean), scale, shift)
        .addcmul_(dy, channels_for(input, gain).view(per_channel));
  }
};

}  // namespace

const NormKernels& portable_kernels() {
  static const PortableKernels kernels;
  return kernels;
}

}  // namespace lockstep::detail
