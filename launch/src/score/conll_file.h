#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include <lockstep/tagging.h>

namespace lockstep::score {

struct TaggedSentence {
  std::vector<std::string> truth;
  std::vector<std::string> predicted;
};

struct TaggedText {
  std::vector<TaggedSentence> sentences;
  std::set<std::string> tags;
  /// What the reader decided on its own.
  std::vector<std::string> warnings;
};

struct ConllOptions {
  /// Decides which prefixes a tag may have. Without one, tags may have any prefix, or none.
  std::optional<TagScheme> scheme;
  /// Those of the true and the predicted tag, from 1, or from -1 at the end. Empty to find them.
  std::vector<int> columns;
};

/// Reads one token a line. Throws `InputError`.
TaggedText read_conll(const std::string& path, const ConllOptions& options);

}  // namespace lockstep::score
