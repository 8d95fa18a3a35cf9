#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/tagging.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/class_counts.h"
#include "metrics/src/metric_state_impl.h"
#include "metrics/src/scoring.h"
#include "metrics/src/tag_notation.h"
#include "metrics/src/tag_set.h"

namespace lockstep {
namespace {

using namespace detail;

struct Sentence {
  std::vector<std::int64_t> predicted;
  std::vector<std::int64_t> truth;
};

void count_sentence(MetricState& state, const TagSet& tags, const Sentence& sentence) {
  const at::Tensor entity_counts = state.accumulator("counts", at::kCPU);
  auto counts = entity_counts.accessor<std::int64_t, 2>();
  const std::vector<Entity> truth = tags.entities(sentence.truth);
  for (const Entity& entity : truth) ++counts[kSupport][entity.type];
  for (const Entity& entity : tags.entities(sentence.predicted)) {
    ++counts[kPredicted][entity.type];
    if (std::ranges::binary_search(truth, entity)) ++counts[kCorrect][entity.type];
  }

  *state.accumulator("tokens", at::kCPU).data_ptr<std::int64_t>() += std::ssize(sentence.truth);
  auto& correct = *state.accumulator("correct_tokens", at::kCPU).data_ptr<std::int64_t>();
  for (std::size_t i = 0; i < sentence.truth.size(); ++i) {
    if (sentence.truth[i] == sentence.predicted[i]) ++correct;
  }
}

}  // namespace

Tagging::Tagging(const TaggingOptions& options)
    : Metric("Tagging",
             fmt::format("{}, ignore_index {}, tags {}", notation_of(options.strict).name,
                         describe_option(options.ignore_index), fmt::join(options.tags, " "))),
      tags_(std::make_shared<TagSet>(options.tags, options.strict)),
      ignore_index_(options.ignore_index) {
  declare_class_counts(state(), std::ssize(tags_->types()));
  state().declare("tokens", Merge::sum, at::kLong);
  state().declare("correct_tokens", Merge::sum, at::kLong);
}

void Tagging::update(const at::Tensor& predictions, const at::Tensor& labels) {
  require_predictions(state(), predictions, labels, tags_->size());
  if (labels.dim() != 1 && labels.dim() != 2) {
    state().refuse(
        fmt::format("expected labels [sentences, tokens] or [tokens], got {}. Reshape them.",
                    describe_tensor(labels)));
  }
  if (labels.numel() == 0) return;
  const Labels checked =
      take_labels(state(), labels, predictions.device(), tags_->size(), ignore_index_);
  const at::Tensor predicted =
      take_predictions(state(), predictions, checked, tags_->size()).cpu().contiguous();
  const at::Tensor truth =
      checked.classes.masked_fill(checked.counts.logical_not(), -1).cpu().contiguous();

  const auto all_predicted = elements<std::int64_t>(predicted);
  const auto all_truth = elements<std::int64_t>(truth);
  const std::int64_t length = labels.size(-1);
  for (std::int64_t start = 0; start < labels.numel(); start += length) {
    Sentence sentence;
    for (std::int64_t i = start; i < start + length; ++i) {
      if (all_truth[i] < 0) continue;
      sentence.predicted.push_back(all_predicted[i]);
      sentence.truth.push_back(all_truth[i]);
    }
    count_sentence(state(), *tags_, sentence);
  }
}

void Tagging::update(const std::vector<std::string>& predictions,
                     const std::vector<std::string>& labels) {
  if (predictions.size() != labels.size()) {
    state().refuse(fmt::format("expected a prediction for each of {} labels, got {}. Align them.",
                               labels.size(), predictions.size()));
  }
  const auto class_of = [&](const std::string& name) {
    const std::optional<std::int64_t> found = tags_->find(name);
    if (!found) {
      set_error(state(),
                fmt::format("expected one of the listed tags, got '{}'. Add it to `tags`.", name));
    }
    return found.value_or(0);
  };
  Sentence sentence;
  for (const std::string& name : predictions) sentence.predicted.push_back(class_of(name));
  for (const std::string& name : labels) sentence.truth.push_back(class_of(name));
  count_sentence(state(), *tags_, sentence);
}

TaggingResult Tagging::finish(const Totals& totals) const {
  const ClassSummary summary = summarize_classes(totals);
  TaggingResult result;
  result.tokens = totals.at("tokens").item<std::int64_t>();
  result.accuracy = ratio(totals.at("correct_tokens").item<std::int64_t>(), result.tokens);
  result.micro = summary.micro;
  result.macro = summary.macro;
  result.weighted = summary.weighted;
  for (std::size_t i = 0; i < summary.per_class.size(); ++i) {
    result.per_type[tags_->types()[i]] = summary.per_class[i];
  }

  result.add("tokens", result.tokens)
      .add("accuracy", result.accuracy)
      .add("support", result.micro.support)
      .add("predicted", result.micro.predicted)
      .add("correct", result.micro.correct);
  report_scores(result, "", result.micro);
  report_scores(result, "macro_", result.macro);
  report_scores(result, "weighted_", result.weighted);
  report_classes(result.set_rows("type", tags_->types()), summary.per_class);
  return result;
}

}  // namespace lockstep
