#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <lockstep/binary_ranking.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/backlog.h"
#include "metrics/src/inputs.h"
#include "metrics/src/ranking/ranking_curve.h"

namespace lockstep {
namespace {

using namespace detail;

/// A long double holds both a double and a 64-bit integer exactly.
template <class Score>
RankingScores rank_samples(const Totals& totals) {
  ScoredSamples<Score> samples;
  const auto scores = elements<double>(totals.at("scores"));
  const auto labels = elements<std::int8_t>(totals.at("labels"));
  for (std::size_t i = 0; i < scores.size(); ++i) samples.add(scores[i], labels[i]);
  const auto pairs = elements<std::int64_t>(totals.at("integer_samples"));
  for (std::size_t i = 0; i < pairs.size(); i += 2)
    samples.add(static_cast<Score>(pairs[i]), pairs[i + 1]);
  return std::move(samples).rank();
}

void keep_samples(MetricState& state, const BinaryRankingOptions& options, const at::Tensor& scores,
                  const at::Tensor& labels) {
  const Labels truth = take_labels(state, labels, scores.device(), 2, options.ignore_index);
  const at::Tensor kept =
      truth.classes.masked_fill(truth.counts.logical_not(), kIgnoredLabel).reshape(-1);
  if (scores.is_floating_point() || scores.element_size() < 8) {
    flag_nan_scores(state, scores, truth.counts);
    state.add("scores", scores.reshape(-1));
    state.add("labels", kept);
    return;
  }
  const at::Tensor integers = scores.to(at::kLong);
  if (scores.scalar_type() == at::kUInt64) {
    state.flag(integers.lt(0).logical_and_(truth.counts), scores, "scores below 2^63",
               "Subtract 2^63, and pass them as int64.");
  }
  state.add("integer_samples", at::stack({integers.reshape(-1), kept}, 1));
}

}  // namespace

BinaryRanking::BinaryRanking(const BinaryRankingOptions& options)
    : Metric("BinaryRanking", "ignore_index " + describe_option(options.ignore_index)),
      options_(options) {
  state().declare("scores", Merge::concatenate, at::kDouble);
  state().declare("labels", Merge::concatenate, at::kChar);
  state().declare("integer_samples", Merge::concatenate, at::kLong, {2});
}

void BinaryRanking::update(const at::Tensor& scores, const at::Tensor& labels) {
  require_real(state(), scores, "scores");
  require_real(state(), labels, "labels");
  if (scores.sizes() != labels.sizes() || labels.is_floating_point()) {
    state().refuse(fmt::format(
        "expected scores and integer or bool labels of one shape, got {} and {}. Pass the score of "
        "class 1 alone, and convert the labels to int64.",
        describe_tensor(scores), describe_tensor(labels)));
  }
  score_soon(state(), scores, labels, /*least_dims=*/1, with_options(keep_samples, options_));
}

BinaryRankingResult BinaryRanking::finish(const Totals& totals) const {
  const auto [positives, negatives, auroc, average_precision, best, curve] =
      totals.at("integer_samples").numel() == 0 ? rank_samples<double>(totals)
                                                : rank_samples<long double>(totals);
  BinaryRankingResult result{{}, positives, negatives, auroc, average_precision, best, curve};
  result.add("positives", result.positives)
      .add("negatives", result.negatives)
      .add("auroc", result.auroc)
      .add("average_precision", result.average_precision)
      .add("best_threshold", result.best.threshold)
      .add("best_f1", result.best.f1);
  return result;
}

}  // namespace lockstep
