#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <lockstep/class_scores.h>
#include <lockstep/metric.h>

// In these metrics, `labels` is an integer tensor of any shape. Floating-point `predictions` are
// scores, such as logits, with the classes as one more, last dimension; of equal scores, the first
// class wins. Integer `predictions` are classes, in the shape of `labels`. Labels may be on another
// device than the predictions. Nothing is read where the label is `ignore_index`.

namespace lockstep {

struct ClassificationOptions {
  std::int64_t num_classes = 0;
  std::optional<std::int64_t> ignore_index = -100;
  /// Also counts how often the label is among this many best scores. As in scikit-learn's
  /// `top_k_accuracy_score`, the later class wins a tie here.
  std::optional<std::int64_t> top_k{};
};

struct ClassificationResult : Report {
  /// Those that were not ignored.
  std::int64_t samples{};
  double accuracy{};
  /// NaN unless `top_k` was set.
  double top_k_accuracy{};
  F1Scores micro{};
  F1Scores macro{};
  /// By support.
  F1Scores weighted{};
  std::vector<ClassScores> per_class{};
};

/// Accuracy, precision, recall and F1, from three counts for each class.
class LOCKSTEP_API Classification : public Metric<ClassificationResult> {
 public:
  explicit Classification(const ClassificationOptions& options);

  void update(const at::Tensor& predictions, const at::Tensor& labels);

 private:
  [[nodiscard]] ClassificationResult finish(const Totals& totals) const override;

  ClassificationOptions options_;
};

struct ConfusionMatrixOptions {
  /// At most 4,096, since the state and the result grow with its square.
  std::int64_t num_classes = 0;
  std::optional<std::int64_t> ignore_index = -100;
};

struct ConfusionMatrixResult : Report {
  std::int64_t samples{};
  /// `counts[label][prediction]`, as int64 on the CPU.
  at::Tensor counts{};
};

class LOCKSTEP_API ConfusionMatrix : public Metric<ConfusionMatrixResult> {
 public:
  explicit ConfusionMatrix(const ConfusionMatrixOptions& options);

  void update(const at::Tensor& predictions, const at::Tensor& labels);

 private:
  [[nodiscard]] ConfusionMatrixResult finish(const Totals& totals) const override;

  ConfusionMatrixOptions options_;
};

struct CalibrationOptions {
  /// Of equal width, each with its upper edge, as in scikit-learn's `calibration_curve`.
  std::int64_t num_bins = 15;
  /// Whether the scores are probabilities. Otherwise they are logits.
  bool probabilities = false;
  std::optional<std::int64_t> ignore_index = -100;
};

struct CalibrationResult : Report {
  struct Bin {
    std::int64_t samples{};
    double confidence{};
    double accuracy{};
  };

  std::int64_t samples{};
  /// The gap between the bins' confidence and accuracy: its mean over samples, and its largest.
  double expected_error{};
  double maximum_error{};
  std::vector<Bin> per_bin{};
};

/// How far the probability of the predicted class is from the chance that it is right.
class LOCKSTEP_API Calibration : public Metric<CalibrationResult> {
 public:
  explicit Calibration(const CalibrationOptions& options = {});

  void update(const at::Tensor& scores, const at::Tensor& labels);

 private:
  [[nodiscard]] CalibrationResult finish(const Totals& totals) const override;

  CalibrationOptions options_;
};

}  // namespace lockstep
