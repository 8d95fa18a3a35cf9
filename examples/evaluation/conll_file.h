#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace examples {

struct TaggedSentence {
  std::vector<std::string> truth;
  std::vector<std::string> predicted;
};

struct TaggedText {
  std::vector<TaggedSentence> sentences;
  std::set<std::string> tags;
};

/// Reads one token a line, with the true and the predicted tag as the last two columns. A tag is O,
/// or starts with one of `prefixes`. Throws `InputError`.
TaggedText read_conll(const std::string& path, std::string_view prefixes);

}  // namespace examples
