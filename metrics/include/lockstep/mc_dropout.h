#pragma once

#include <cstdint>
#include <functional>

#include <lockstep/evaluate.h>

namespace lockstep {

struct McDropoutOptions {
  std::int64_t draws = 30;
  /// No forward pass gets more rows, whatever the number of draws.
  std::int64_t max_rows = 256;
  /// With the rank, it picks the random stream. The program's own streams are left as they were.
  std::uint64_t seed = 0;
  /// Whether `forward` returns probabilities. Otherwise they are logits.
  bool probabilities = false;
  /// As in `EvaluateOptions`.
  bool show_progress = true;
  std::function<void(std::int64_t done)> on_progress{};
  bool check_replicas = true;
  bool keep_step = false;
};

/// What the draws say of some samples, as baal defines it. The tensors are on the model's device.
struct Uncertainty {
  /// `[rows, classes, ...]`: of each class's probability over the draws. The variance is biased.
  at::Tensor mean;
  at::Tensor variance;
  /// `[rows, ...]`: the entropy of `mean`, in nats.
  at::Tensor entropy;
  /// `entropy`, less the draws' mean entropy: the part that comes from their disagreement.
  at::Tensor bald;
  /// The gap between the two largest of `mean`. Here, smaller is less certain.
  at::Tensor margin;
};

/// Collective. As `evaluate`, with each sample going through `forward` `draws` times. The model is
/// in training mode, so that dropout is on however it is written, but for its normalisation layers.
/// A trace keeps the modes that it was made in, and is refused unless they are these.
///
/// `forward` returns `[rows, classes, ...]`. Where the limit has room, draws are stacked, so `rows`
/// may hold an index several times. Draws are folded as they come, and none is kept.
LOCKSTEP_API LoopResult
mc_dropout(const ModelRef& model, std::int64_t num_samples, const Group& group,
           const McDropoutOptions& options,
           const std::function<at::Tensor(const at::Tensor& rows)>& forward,
           const std::function<void(const at::Tensor& rows, const Uncertainty&)>& consume,
           CallSite site = {});

}  // namespace lockstep
