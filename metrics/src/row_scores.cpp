#include "metrics/src/row_scores.h"

#include <optional>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "metrics/src/kernels/threads.h"

namespace lockstep::detail {
namespace {

std::optional<Element> kernel_element(const at::Tensor& scores) {
  if (!scores.is_cpu() || scores.stride(-1) != 1 || scores.is_neg()) return std::nullopt;
  if (scores.scalar_type() == at::kFloat) return Element::float32;
  if (scores.scalar_type() == at::kHalf) return Element::float16;
  if (scores.scalar_type() == at::kBFloat16) return Element::bfloat16;
  return std::nullopt;
}

/// Rows need not be evenly spaced, as when a causal model's last position is cut off.
std::int64_t offset_of_row(at::IntArrayRef sizes, at::IntArrayRef strides, std::int64_t index) {
  std::int64_t offset = 0;
  for (std::int64_t d = std::ssize(sizes) - 2; d > 0; --d) {
    offset += index % sizes[d] * strides[d];
    index /= sizes[d];
  }
  return offset + index * strides[0];
}

/// Counts the classes that rank before the label, which needs no sort and is exact at ties.
at::Tensor count_rivals(const at::Tensor& rows, const at::Tensor& label) {
  const at::Tensor own = rows.gather(1, label);
  const at::Tensor is_later = at::arange(rows.size(1), label.options()).gt(label);
  return rows.eq(own).logical_and_(is_later).logical_or_(rows.gt(own)).sum(1);
}

}  // namespace

RowScores score_rows(const at::Tensor& scores, const Labels& labels, RowQuestions questions) {
  const std::optional<Element> element = kernel_element(scores);
  if (!element) return score_rows_by_aten(scores, labels, questions);

  const auto blank = [&](at::ScalarType dtype) { return at::empty(labels.classes.sizes(), dtype); };
  RowScores result{blank(at::kLong), blank(at::kFloat), blank(at::kLong), blank(at::kFloat)};
  const at::Tensor classes = labels.classes.contiguous();
  const at::Tensor counts = labels.counts.contiguous();
  const std::int64_t length = scores.size(-1);
  const auto* const data = static_cast<const char*>(scores.const_data_ptr());
  const std::int64_t width = scores.element_size();
  const at::IntArrayRef sizes = scores.sizes();
  const at::IntArrayRef strides = scores.strides();
  constexpr std::int64_t kScoresWorthAThread = 1 << 16;
  in_parallel(classes.numel(), kScoresWorthAThread / length + 1,
              [&](std::int64_t first, std::int64_t last) {
                const auto label = elements<std::int64_t>(classes);
                const auto wanted = elements<bool>(counts);
                auto* const best_class = result.best_class.data_ptr<std::int64_t>();
                auto* const best = result.best.data_ptr<float>();
                auto* const rivals = result.rivals.data_ptr<std::int64_t>();
                auto* const log_likelihood = result.log_likelihood.data_ptr<float>();
                for (std::int64_t i = first; i < last; ++i) {
                  const char* const start = data + offset_of_row(sizes, strides, i) * width;
                  const RowAnswers row =
                      wanted[i] ? scan_row(start, *element, length, label[i], questions)
                                : RowAnswers{};
                  best_class[i] = row.best_class;
                  best[i] = row.best;
                  rivals[i] = row.rivals;
                  log_likelihood[i] = row.log_likelihood;
                }
              });
  if (!questions.rivals) result.rivals.reset();
  if (!questions.likelihood) result.log_likelihood.reset();
  return result;
}

RowScores score_rows_by_aten(const at::Tensor& scores, const Labels& labels,
                             RowQuestions questions) {
  // The maximum is NaN if any score is, so one pass finds both.
  const auto [best, best_class] = scores.detach().max(-1);
  RowScores result{best_class, best};
  if (!questions.rivals && !questions.likelihood) return result;

  const at::ScalarType precision = at::promoteTypes(scores.scalar_type(), at::kFloat);
  std::vector<at::Tensor> rivals;
  std::vector<at::Tensor> likelihoods;
  for_each_tile(scores, labels, [&](const at::Tensor& rows, const Labels& tile) {
    const at::Tensor label = tile.classes.unsqueeze(1);
    if (questions.rivals) rivals.push_back(count_rivals(rows, label));
    if (questions.likelihood)
      likelihoods.push_back(rows.log_softmax(1, precision).gather(1, label));
  });
  if (questions.rivals) result.rivals = at::cat(rivals).view(labels.classes.sizes());
  if (questions.likelihood)
    result.log_likelihood = at::cat(likelihoods).view(labels.classes.sizes());
  return result;
}

}  // namespace lockstep::detail
