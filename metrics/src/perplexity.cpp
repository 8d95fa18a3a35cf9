#include <lockstep/perplexity.h>

#include "metrics/src/backlog.h"
#include "metrics/src/mistakes.h"
#include "metrics/src/row_scores.h"
#include "metrics/src/scoring.h"

namespace lockstep {
namespace {

using namespace detail;

void add_token_losses(MetricState& state, const PerplexityOptions& options,
                      const at::Tensor& logits, const at::Tensor& labels) {
  const Labels truth =
      take_labels(state, labels, logits.device(), logits.size(-1), options.ignore_index);
  const at::Tensor likelihood = score_rows(logits, truth, {.likelihood = true}).log_likelihood;
  state.flag(likelihood.isnan().logical_and_(truth.counts), likelihood,
             "logits whose softmax is a number",
             "Look for NaN or infinite logits, from a model that has diverged or overflowed.");
  state.add("tokens", truth.counts.sum());
  state.add("loss", likelihood.masked_fill(truth.counts.logical_not(), 0).sum(at::kDouble).neg_());
}

}  // namespace

Perplexity::Perplexity(const PerplexityOptions& options)
    : Metric("Perplexity", "ignore_index " + describe_option(options.ignore_index)),
      options_(options) {
  state().declare("tokens", Merge::sum, at::kLong);
  state().declare("loss", Merge::sum, at::kDouble);
  declare_mistakes(state());
}

void Perplexity::update(const at::Tensor& logits, const at::Tensor& labels) {
  require_scores(state(), logits, labels);
  look_for_probabilities(state(), logits);
  score_soon(state(), logits, labels, /*least_dims=*/1, with_options(add_token_losses, options_));
}

PerplexityResult Perplexity::finish(const Totals& totals) const {
  refuse_probabilities("Perplexity", totals, "Pass their log().");
  PerplexityResult result;
  result.tokens = totals.at("tokens").item<std::int64_t>();
  result.loss = ratio(totals.at("loss").item<double>(), result.tokens);
  result.perplexity = std::exp(result.loss);
  result.add("tokens", result.tokens).add("loss", result.loss).add("perplexity", result.perplexity);
  return result;
}

}  // namespace lockstep
