#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/class_scores.h>
#include <lockstep/metric.h>

namespace lockstep {

namespace detail {
class TagSet;
}

enum class TagScheme { iob1, iob2, ioe1, ioe2, iobes, bilou };

struct TaggingOptions {
  /// The name of each class: "O", or one of B, I, E, S, L and U, as a rule with a type: "B-PER".
  std::vector<std::string> tags{};
  /// Counts only entities that are well formed in this scheme, as seqeval's strict mode does.
  /// Without it, tags of any scheme are read leniently, as by conlleval, with L as E and U as S.
  std::optional<TagScheme> strict{};
  /// Positions with this label, such as later sub-words and padding, are cut out of the sentence.
  std::optional<std::int64_t> ignore_index = -100;
};

struct TaggingResult : Report {
  std::int64_t tokens{};
  /// Of tokens.
  double accuracy{};
  /// Over all entities, with their counts.
  ClassScores micro{};
  F1Scores macro{};
  F1Scores weighted{};
  /// Tags without a type have the type "_".
  std::map<std::string, ClassScores> per_type{};
};

/// Precision, recall and F1 of whole entities: one is correct if its type and both ends are.
class LOCKSTEP_API Tagging : public Metric<TaggingResult> {
 public:
  explicit Tagging(const TaggingOptions& options);

  /// `labels` is `[sentences, tokens]` or `[tokens]`, and indexes `tags`. `predictions` are
  /// integers of that shape, or logits with the tags as one more dimension. Waits for the device.
  void update(const at::Tensor& predictions, const at::Tensor& labels);

  /// One sentence, by the names of its tags.
  void update(const std::vector<std::string>& predictions, const std::vector<std::string>& labels);

 private:
  [[nodiscard]] TaggingResult finish(const Totals& totals) const override;

  std::shared_ptr<const detail::TagSet> tags_;
  std::optional<std::int64_t> ignore_index_;
};

}  // namespace lockstep
