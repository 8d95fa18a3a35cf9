#include "examples/evaluation/conll_file.h"

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "examples/evaluation/input_file.h"

namespace examples {
namespace {

constexpr std::string_view kAllPrefixes = "BIESLU";

std::vector<std::string_view> split_columns(std::string_view line) {
  constexpr std::string_view kBlanks = " \t\f\v";
  std::vector<std::string_view> columns;
  for (auto start = line.find_first_not_of(kBlanks); start != std::string_view::npos;) {
    const auto end = line.find_first_of(kBlanks, start);
    columns.push_back(line.substr(start, end - start));
    start = line.find_first_not_of(kBlanks, end);
  }
  return columns;
}

bool is_tag(std::string_view text, std::string_view prefixes) {
  const bool has_form = text.size() == 1 || (text.size() > 2 && text[1] == '-');
  return text == "O" || (has_form && prefixes.find(text[0]) != std::string_view::npos);
}

bool is_boundary(const std::vector<std::string_view>& columns) {
  return columns.empty() || columns[0] == "-DOCSTART-" || columns[0] == "-X-";
}

/// "#" is also a token, whose line has tags.
bool is_comment(const std::vector<std::string_view>& columns) {
  return columns[0].starts_with('#') &&
         std::none_of(columns.end() - std::min<std::ptrdiff_t>(std::ssize(columns), 2),
                      columns.end(),
                      [](std::string_view text) { return is_tag(text, kAllPrefixes); });
}

/// A line that has lost a column could pass off another column as the truth.
class ColumnCounts {
 public:
  void add(std::size_t columns, std::size_t line) {
    ++counts_.try_emplace(columns, Count{0, line}).first->second.lines;
  }

  void check(const std::string& path) const {
    const auto usual = std::ranges::max_element(
        counts_, {}, [](const auto& entry) { return std::pair(entry.second.lines, entry.first); });
    if (usual == counts_.begin()) return;
    throw InputError(fmt::format(
        "{}:{}: expected {} columns, as on line {}, got {}. Fill in the missing column.", path,
        counts_.begin()->second.first_line, usual->first, usual->second.first_line,
        counts_.begin()->first));
  }

 private:
  struct Count {
    std::size_t lines;
    std::size_t first_line;
  };

  std::map<std::size_t, Count> counts_;
};

}  // namespace

TaggedText read_conll(const std::string& path, std::string_view prefixes) {
  const std::string content = read_text(path);
  TaggedText text;
  ColumnCounts widths;
  bool is_in_sentence = false;
  std::size_t number = 1;
  for (std::size_t start = 0, end = 0; start < content.size(); start = end + 1, ++number) {
    end = std::min(content.find('\n', start), content.size());
    std::string_view line = std::string_view(content).substr(start, end - start);
    // Files that were joined have one at each seam.
    if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
    const std::vector<std::string_view> columns = split_columns(line);
    if (is_boundary(columns)) {
      is_in_sentence = false;
      continue;
    }
    if (is_comment(columns)) continue;
    if (columns.size() < 2) {
      throw InputError(
          fmt::format("{}:{}: expected a true and a predicted tag, got only '{:.60}'. Separate the "
                      "columns with "
                      "spaces or tabs.",
                      path, number, columns[0]));
    }
    const std::string truth(columns[columns.size() - 2]);
    const std::string predicted(columns.back());
    for (const std::string& tag : {truth, predicted}) {
      if (!is_tag(tag, prefixes)) {
        throw InputError(
            fmt::format("{}:{}: expected a tag (O, or one of {} and a type, as in I-PER), got "
                        "'{:.60}'. The last "
                        "two columns must be the true and the predicted tag.",
                        path, number, fmt::join(prefixes, ", "), tag));
      }
      text.tags.insert(tag);
    }
    widths.add(columns.size(), number);
    if (!std::exchange(is_in_sentence, true)) text.sentences.emplace_back();
    text.sentences.back().truth.push_back(truth);
    text.sentences.back().predicted.push_back(predicted);
  }
  if (text.sentences.empty()) {
    throw InputError(
        fmt::format("{}: expected a token and its tags on each line, got none.", path));
  }
  widths.check(path);
  return text;
}

}  // namespace examples
