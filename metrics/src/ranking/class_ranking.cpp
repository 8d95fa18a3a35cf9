#include <ATen/ops/arange.h>
#include <fmt/format.h>

#include <lockstep/class_ranking.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/backlog.h"
#include "metrics/src/class_counts.h"
#include "metrics/src/mistakes.h"
#include "metrics/src/probabilities.h"
#include "metrics/src/ranking/ranking_curve.h"

namespace lockstep {
namespace {

using namespace detail;

constexpr std::int64_t kMostThresholdCounts = std::int64_t{1} << 27;

/// The sigmoid keeps their order, but would round large logits to one probability.
bool ranks_logits(const ClassRankingOptions& options) {
  return options.multi_label && !options.probabilities && !options.num_thresholds;
}

/// The last of 0, 1/n, ... 1 that each probability reaches, as far as its `dtype` can tell.
at::Tensor threshold_steps(const at::Tensor& probabilities, std::int64_t n, at::ScalarType dtype) {
  const at::Tensor known = probabilities.nan_to_num().clamp_(0, 1);
  const at::Tensor nearest = known.mul(n).round_();
  return nearest.to(at::kLong).sub_(nearest.div(n).to(dtype).gt(known).to(at::kLong));
}

/// For `[rows, classes]` scores, with labels of 0 and 1 in the same shape.
void keep_ranked_rows(MetricState& state, const ClassRankingOptions& options,
                      const at::Tensor& scores, const Labels& labels) {
  take_probabilities_or_logits(state, scores, labels.counts, options.probabilities);
  at::Tensor values = scores.to(at::kDouble).contiguous();
  if (!options.probabilities && !ranks_logits(options)) {
    values = options.multi_label ? probabilities_of_logits(values) : values.softmax(1);
    state.flag(values.isnan().logical_and_(labels.counts), scores, "a finite largest logit",
               "Look for an overflow in half precision.");
  }
  if (!options.num_thresholds) {
    state.add("scores", values);
    state.add("labels", labels.classes.masked_fill(labels.counts.logical_not(), kIgnoredLabel));
    return;
  }
  const std::int64_t steps = *options.num_thresholds;
  const at::Tensor step = threshold_steps(
      values, steps - 1,
      options.probabilities ? at::promoteTypes(scores.scalar_type(), at::kFloat) : at::kDouble);
  const at::Tensor cells = at::arange(options.num_classes, step.options())
                               .mul(2 * steps)
                               .add(labels.classes, steps)
                               .add_(step);
  state.accumulator("counts", cells.device())
      .view(-1)
      .scatter_add_(0, cells.reshape(-1), labels.counts.reshape(-1).to(at::kLong));
}

RankingScores rank_counts(const at::Tensor& counts) {
  const auto by_label = counts.accessor<std::int64_t, 2>();
  const std::int64_t last = counts.size(1) - 1;
  RankingCurve curve(counts[1].sum().item<std::int64_t>(), counts[0].sum().item<std::int64_t>());
  for (std::int64_t step = last, higher = 0; step >= 0; higher += by_label[0][step--]) {
    if (by_label[1][step] > 0)
      curve.add(ratio(step, last), by_label[1][step], higher, by_label[0][step]);
  }
  return curve.finish();
}

RankingScores rank_column(const Totals& totals, std::int64_t column, bool has_logits) {
  const auto scores = totals.at("scores").accessor<double, 2>();
  const auto labels = totals.at("labels").accessor<std::int8_t, 2>();
  ScoredSamples<double> samples;
  for (std::int64_t row = 0; row < scores.size(0); ++row)
    samples.add(scores[row][column], labels[row][column]);
  RankingScores ranked = std::move(samples).rank();
  if (!has_logits) return ranked;
  ranked.curve.thresholds = probabilities_of_logits(ranked.curve.thresholds);
  ranked.best.threshold =
      probabilities_of_logits(tensor_of({&ranked.best.threshold, 1})).item<double>();
  return ranked;
}

double weighted_by_positives(const std::vector<RankingScores>& classes,
                             double RankingScores::* score) {
  double sum = 0;
  std::int64_t weight = 0;
  for (const RankingScores& each : classes) {
    if (std::isnan(each.*score)) continue;
    sum += static_cast<double>(each.positives) * each.*score;
    weight += each.positives;
  }
  return ratio(sum, weight);
}

void keep_scores(MetricState& state, const ClassRankingOptions& options, const at::Tensor& scores,
                 const at::Tensor& labels) {
  const std::int64_t classes = options.num_classes;
  const at::Device device = scores.device();
  if (options.multi_label) {
    return for_each_row_tile(scores, labels, [&](const at::Tensor& tile, const at::Tensor& own) {
      keep_ranked_rows(state, options, tile, take_flags(state, own, device, options.ignore_index));
    });
  }
  for_each_tile(scores, take_labels(state, labels, device, classes, options.ignore_index),
                [&](const at::Tensor& tile, const Labels& own) {
                  const at::Tensor all = at::arange(classes, own.classes.options());
                  keep_ranked_rows(state, options, tile,
                                   {own.classes.unsqueeze(1).eq(all).to(at::kLong),
                                    own.counts.unsqueeze(1).expand(tile.sizes())});
                });
}

}  // namespace

ClassRanking::ClassRanking(const ClassRankingOptions& options)
    : Metric("ClassRanking",
             fmt::format("num_classes {}, multi_label {}, probabilities {}, num_thresholds {}, "
                         "ignore_index {}",
                         options.num_classes, options.multi_label, options.probabilities,
                         describe_option(options.num_thresholds),
                         describe_option(options.ignore_index))),
      options_(options) {
  const std::int64_t classes = options.num_classes;
  require_option("ClassRanking", "num_classes", classes, options.multi_label ? 1 : 2, kMostClasses);
  declare_logit_check(state());
  declare_mistakes(state());
  if (const auto steps = options.num_thresholds) {
    require_option("ClassRanking", "num_thresholds", *steps, 2, kMostThresholdCounts / classes);
    state().declare("counts", Merge::sum, at::kLong, {classes, 2, *steps});
  } else {
    state().declare("rows", Merge::sum, at::kLong);
    state().declare("scores", Merge::concatenate, at::kDouble, {classes});
    state().declare("labels", Merge::concatenate, at::kChar, {classes});
  }
}

void ClassRanking::update(const at::Tensor& scores, const at::Tensor& labels) {
  const std::int64_t classes = options_.num_classes;
  if (options_.multi_label) {
    require_one_for_each_class(state(), scores, labels, classes);
  } else {
    require_predictions(state(), scores, labels, classes);
  }
  if (!scores.is_floating_point()) {
    state().refuse(fmt::format("expected floating-point scores, got {}. Pass the logits.",
                               describe_tensor(scores)));
  }
  if (labels.numel() == 0) return;
  if (!options_.num_thresholds) {
    state().add("rows", scores.numel() / classes);
    const auto rows = state().accumulator("rows", at::kCPU).item<std::int64_t>();
    if (rows > options_.max_bytes / (9 * classes)) {
      state().refuse(fmt::format(
          "expected at most {} bytes of scores, got {} for {} samples of {} classes. Set "
          "num_thresholds, which keeps counts instead, or raise max_bytes.",
          options_.max_bytes, 9 * rows * classes, rows, classes));
    }
  }
  if (!options_.multi_label && !options_.probabilities) look_for_probabilities(state(), scores);
  score_soon(state(), scores, labels, /*least_dims=*/options_.multi_label ? 2 : 1,
             with_options(keep_scores, options_));
}

ClassRankingResult ClassRanking::finish(const Totals& totals) const {
  refuse_probabilities("ClassRanking", totals, "Set the option `probabilities`.");
  warn_unless_logits("ClassRanking", totals, "Set the option `probabilities`.");
  ClassRankingResult result;
  std::vector<RankingScores>& classes = result.per_class;
  for (std::int64_t i = 0; i < options_.num_classes; ++i) {
    classes.push_back(options_.num_thresholds ? rank_counts(totals.at("counts")[i])
                                              : rank_column(totals, i, ranks_logits(options_)));
  }
  const std::vector<double> aurocs = column(classes, &RankingScores::auroc);
  const std::vector<double> precisions = column(classes, &RankingScores::average_precision);
  const std::vector<BestThreshold> best = column(classes, &RankingScores::best);
  result.macro_auroc = mean_of_defined(aurocs);
  result.macro_average_precision = mean_of_defined(precisions);
  result.weighted_auroc = weighted_by_positives(classes, &RankingScores::auroc);
  result.weighted_average_precision =
      weighted_by_positives(classes, &RankingScores::average_precision);

  result.add("macro_auroc", result.macro_auroc)
      .add("macro_average_precision", result.macro_average_precision)
      .add("weighted_auroc", result.weighted_auroc)
      .add("weighted_average_precision", result.weighted_average_precision)
      .set_rows("class", numbered(classes.size()))
      .add_column("auroc", aurocs)
      .add_column("average_precision", precisions)
      .add_column("best_threshold", column(best, &BestThreshold::threshold))
      .add_column("best_f1", column(best, &BestThreshold::f1))
      .add_column("positives", column(classes, &RankingScores::positives));
  return result;
}

}  // namespace lockstep
