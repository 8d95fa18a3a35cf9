#pragma once

#include <cstdint>
#include <optional>

#include <lockstep/metric.h>

namespace lockstep {

struct PerplexityOptions {
  std::optional<std::int64_t> ignore_index = -100;
};

struct PerplexityResult : Report {
  /// Those that were not ignored.
  std::int64_t tokens{};
  /// The mean cross-entropy of a token, in nats.
  double loss{};
  double perplexity{};
};

/// Token loss and perplexity, in which every token weighs the same, whatever its batch.
class LOCKSTEP_API Perplexity : public Metric<PerplexityResult> {
 public:
  explicit Perplexity(const PerplexityOptions& options = {});

  /// `logits` has the shape of `labels`, and the vocabulary as one more, last dimension. Nothing is
  /// shifted: for a causal model, pass the logits without their last position and the labels
  /// without their first.
  void update(const at::Tensor& logits, const at::Tensor& labels);

 private:
  [[nodiscard]] PerplexityResult finish(const Totals& totals) const override;

  PerplexityOptions options_;
};

}  // namespace lockstep
