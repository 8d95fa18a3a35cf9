#pragma once

#include "metrics/src/inputs.h"
#include "metrics/src/kernels/scan_row.h"

namespace lockstep::detail {

/// `RowAnswers` as tensors in the shape of the labels. Those that were not asked for are undefined,
/// and all are arbitrary where a label does not count.
struct RowScores {
  at::Tensor best_class;
  at::Tensor best;
  at::Tensor rivals{};
  at::Tensor log_likelihood{};
};

/// For scores whose last dimension is the classes. It makes no copy of them. The CPU kernel reads
/// them once, and skips the rows whose labels do not count.
RowScores score_rows(const at::Tensor& scores, const Labels& labels, RowQuestions questions = {});

/// The fallback for other devices, for double and for strided classes: ATen, on bounded tiles.
RowScores score_rows_by_aten(const at::Tensor& scores, const Labels& labels,
                             RowQuestions questions);

}  // namespace lockstep::detail
