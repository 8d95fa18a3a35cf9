#pragma once

#include "metrics/src/inputs.h"

// Class counts for `[images, classes, h, w]` logits and `[images, H, W]` labels, as if the logits
// had been interpolated bilinearly to the labels' size. The interpolated logits never exist.

namespace lockstep::detail {

/// The CPU's kernel: the state "counts" of class_counts.h for this batch. Undefined for other
/// devices, for double, and where a logit is not finite.
at::Tensor count_upsampled_by_kernel(const at::Tensor& logits, const Labels& labels,
                                     bool align_corners);

struct UpsampledBest {
  /// NaN where any class is.
  at::Tensor score;
  at::Tensor classes;
};

/// The fallback: one image's argmax at full size, by ATen, a few classes at a time.
UpsampledBest best_upsampled_by_aten(const at::Tensor& image, at::IntArrayRef size,
                                     bool align_corners);

/// Adds a batch to the state "counts", by the kernel or the fallback.
void count_upsampled(MetricState& state, const at::Tensor& logits, const Labels& labels,
                     bool align_corners);

}  // namespace lockstep::detail
