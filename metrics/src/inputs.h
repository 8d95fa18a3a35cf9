#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <lockstep/metric.h>

#include "comm/internal/tensors.h"

// The checks and conversions that an update starts with. Wrong shapes are refused, and wrong values
// are flagged. Nothing here waits for a GPU, unless it has to bring labels to the host.

namespace lockstep::detail {

/// A number, or "none".
std::string describe_option(std::optional<std::int64_t> option);

/// Throws unless a constructor's option is from `least` to `most`.
void require_option(std::string_view metric, std::string_view option, std::int64_t value,
                    std::int64_t least, std::int64_t most);

/// Refuses all but a dense tensor of real numbers.
void require_real(MetricState& state, const at::Tensor& tensor, std::string_view name);

/// Refuses all but integer labels, with integer predictions of their shape or with scores that have
/// `num_classes` in the extra dimension `class_dim`, which is 1 or -1.
void require_predictions(MetricState& state, const at::Tensor& predictions,
                         const at::Tensor& labels, std::int64_t num_classes, int class_dim = -1);

/// As `require_predictions`, for scores alone. Returns the number of classes that they have.
std::int64_t require_scores(MetricState& state, const at::Tensor& scores, const at::Tensor& labels);

/// Refuses all but real predictions and labels of one shape, with `num_classes` last.
void require_one_for_each_class(MetricState& state, const at::Tensor& predictions,
                                const at::Tensor& labels, std::int64_t num_classes);

/// Labels that are safe to index with, whatever came in.
struct Labels {
  /// int64, and 0 where they do not count.
  at::Tensor classes;
  /// Whether each is neither ignored nor bad.
  at::Tensor counts;
};

/// As `tensor.to(device, dtype)`, without waiting for the GPU unless the host needs its values.
at::Tensor send_to(at::Device device, at::ScalarType dtype, const at::Tensor& tensor);

/// Whether each of the int64 `labels` differs from `ignore_index`.
at::Tensor not_ignored(const at::Tensor& labels, std::optional<std::int64_t> ignore_index);

/// Flags the labels that are not ignored and not a class.
Labels take_labels(MetricState& state, const at::Tensor& labels, at::Device device,
                   std::int64_t num_classes, std::optional<std::int64_t> ignore_index);

/// The same for labels that are 0 or 1, in any dtype.
Labels take_flags(MetricState& state, const at::Tensor& labels, at::Device device,
                  std::optional<std::int64_t> ignore_index);

/// The predicted classes, as safe to index with. Flags those that are no class, and NaN scores.
at::Tensor take_predictions(MetricState& state, const at::Tensor& predictions, const Labels& labels,
                            std::int64_t num_classes, int class_dim = -1);

/// False only if the host can see by their sum that all `values` are finite. A sum is several times
/// as fast as a search.
bool may_be_non_finite(const at::Tensor& values);

void flag_nan_scores(MetricState& state, const at::Tensor& scores, const at::Tensor& counts);

/// What an update may allocate on a GPU, beside a few copies of its labels.
inline constexpr std::int64_t kGpuScratchBytes = 64 << 20;

/// A CPU's tile should stay in its cache, and a GPU's should be worth a launch.
std::int64_t tile_elements(const at::Tensor& scores);

using TileVisitor = std::function<void(const at::Tensor& scores, const Labels& labels)>;

/// Visits `[rows, classes]` scores and `[rows]` labels, so few rows at a time that temporaries of
/// their size stay small.
void for_each_tile(const at::Tensor& scores, const Labels& labels, const TileVisitor& visit);

/// Likewise for two tensors of one shape, as `[rows, classes]` each.
void for_each_row_tile(const at::Tensor& one, const at::Tensor& other,
                       const std::function<void(const at::Tensor&, const at::Tensor&)>& visit);

/// A copy.
at::Tensor tensor_of(std::span<const double> values);

/// The elements of a contiguous CPU tensor.
template <class T>
std::span<const T> elements(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<T>(), static_cast<std::size_t>(tensor.numel())};
}

}  // namespace lockstep::detail
