#include <algorithm>

#include <fmt/format.h>

#include <lockstep/binary_ranking.h>

#include "metrics/src/inputs.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;

/// Dropping ignored samples in `update` would wait for the GPU, so they are kept under this label.
constexpr std::int8_t kIgnored = -1;

/// The scores of the samples with `label`, best first.
std::vector<double> sorted_scores(const Totals& totals, std::int8_t label) {
  const auto scores = elements<double>(totals.at("scores"));
  const auto labels = elements<std::int8_t>(totals.at("labels"));
  std::vector<double> chosen;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    if (labels[i] == label) chosen.push_back(scores[i]);
  }
  std::ranges::sort(chosen, std::greater());
  return chosen;
}

}  // namespace

BinaryRanking::BinaryRanking(const BinaryRankingOptions& options)
    : Metric("BinaryRanking", "ignore_index " + describe_option(options.ignore_index)),
      options_(options) {
  state().declare("scores", Merge::concatenate, at::kDouble);
  state().declare("labels", Merge::concatenate, at::kChar);
}

void BinaryRanking::update(const at::Tensor& scores, const at::Tensor& labels) {
  require_real(state(), scores, "scores");
  require_real(state(), labels, "labels");
  if (scores.sizes() != labels.sizes() || labels.is_floating_point()) {
    state().refuse(fmt::format(
        "expected scores and integer or bool labels of one shape, got {} and {}. Pass the score of "
        "class 1 alone, and convert the labels to at::kLong.",
        describe_input(scores), describe_input(labels)));
  }
  const Labels truth = take_labels(state(), labels, scores.device(), 2, options_.ignore_index);
  flag_nan_scores(state(), scores, truth.counts);
  state().add("scores", scores.reshape(-1));
  state().add("labels",
              truth.classes.masked_fill(truth.counts.logical_not(), kIgnored).reshape(-1));
}

BinaryRankingResult BinaryRanking::finish(const Totals& totals) const {
  const std::vector<double> positives = sorted_scores(totals, 1);
  const std::vector<double> negatives = sorted_scores(totals, 0);
  // Over pairs of a positive and a negative: two for one in the right order, and one for a tie.
  std::uint64_t points = 0;
  double precisions = 0;
  std::size_t above = 0;
  std::size_t reached = 0;
  for (std::size_t first = 0, found = 0; first < positives.size(); first = found) {
    const double threshold = positives[first];
    while (found < positives.size() && positives[found] == threshold) ++found;
    while (above < negatives.size() && negatives[above] > threshold) ++above;
    while (reached < negatives.size() && negatives[reached] >= threshold) ++reached;
    points += (found - first) * (2 * negatives.size() - above - reached);
    precisions += static_cast<double>(found - first) * ratio(found, found + reached);
  }

  BinaryRankingResult result;
  result.positives = std::ssize(positives);
  result.negatives = std::ssize(negatives);
  result.auroc = ratio(points, 2 * positives.size() * negatives.size());
  result.average_precision = ratio(precisions, positives.size());
  result.add("positives", result.positives)
      .add("negatives", result.negatives)
      .add("auroc", result.auroc)
      .add("average_precision", result.average_precision);
  return result;
}

}  // namespace lockstep
