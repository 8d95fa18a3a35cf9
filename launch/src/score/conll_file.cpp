#include "launch/src/score/conll_file.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <ranges>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/text.h"
#include "launch/src/score/conll_lines.h"
#include "launch/src/score/input_file.h"
#include "metrics/src/tag_notation.h"

namespace lockstep::score {
namespace {

constexpr std::string_view kRemedy =
    "Correct it, or name the columns of the true and the predicted tag with --columns.";

using detail::is_number;
using detail::is_tag;
using detail::may_be_type;

/// A comment, or the token "#" or a hashtag.
bool may_be_comment(const ConllLine& line) {
  return line.columns[0].starts_with('#');
}

/// As the lines of CoNLL-U are.
bool is_numbered(const ConllLine& line) {
  return line.columns.size() >= 10 && is_number(line.columns[0]);
}

/// There, a word such as "1-2" spans tokens that follow, and "1.1" is not in the text.
bool is_no_token(const ConllLine& line) {
  return is_numbered(line) && line.columns[0].find_first_of("-.") != std::string_view::npos;
}

class ConllReader {
 public:
  ConllReader(const std::string& path, const ConllOptions& options, std::vector<ConllLine> lines)
      : path_(path), options_(options), lines_(std::move(lines)) {
    const auto numbered = std::ranges::count_if(lines_, is_numbered);
    if (2 * numbered > std::ranges::count_if(lines_, std::not_fn(may_be_comment)))
      std::erase_if(lines_, is_no_token);
    std::map<std::size_t, std::size_t> lines_by_width;
    for (const ConllLine& line : lines_) {
      if (may_be_comment(line)) continue;
      tokens_.push_back(&line);
      // Of two widths that are as frequent, the greater.
      const std::size_t width = line.columns.size();
      const std::pair standing(++lines_by_width[width], width);
      if (width_ == 0 || standing > std::pair(lines_by_width[width_], width_)) width_ = width;
    }
  }

  TaggedText read(bool ends_within_line) {
    options_.columns.empty() ? find_columns() : take_columns();
    find_bare_types();
    const bool has_guessed = columns_ != kLastTwo || !bare_types_.empty();
    if (options_.columns.empty() && has_guessed) confirm_columns();
    if (!bare_types_.empty()) {
      text_.warnings.push_back(
          fmt::format("{}: the tags have no prefixes, so each run of one tag other than O counts "
                      "as one entity.",
                      path_));
    }

    const ConllLine* previous = nullptr;
    bool is_last_tag_new = false;
    for (const ConllLine& line : lines_) {
      if (is_comment(line)) continue;
      if (line.columns.size() < 2) {
        fail(line, fmt::format("expected a true and a predicted tag, got only '{}'. Separate the "
                               "columns with spaces or tabs.",
                               detail::quotable(line.columns[0])));
      }
      if (previous == nullptr || line.sentence != previous->sentence)
        text_.sentences.emplace_back();
      previous = &line;
      text_.sentences.back().truth.push_back(tag_in(line, columns_[0]));
      const std::size_t known_tags = text_.tags.size();
      text_.sentences.back().predicted.push_back(tag_in(line, columns_[1]));
      is_last_tag_new = text_.tags.size() > known_tags;
      require_width(line);
    }
    if (text_.sentences.empty())
      throw InputError(path_ + ": expected a token and its tags on each line, got none.");
    if (ends_within_line && is_last_tag_new) {
      text_.warnings.push_back(
          fmt::format("{}:{}: the last line has no end, and a tag that no other has. The file may "
                      "be cut short.",
                      path_, previous->number));
    }
    return std::move(text_);
  }

 private:
  /// Counted from the end.
  using Columns = std::array<std::size_t, 2>;
  static constexpr Columns kLastTwo{1, 0};

  [[noreturn]] void fail(const ConllLine& line, std::string_view problem) const {
    throw InputError(fmt::format("{}:{}: {}", path_, line.number, problem));
  }

  template <class Test>
  [[nodiscard]] bool mostly(std::size_t column, Test test) const {
    const auto passes = [&](const ConllLine* line) { return test(line->from_end(column)); };
    return 2 * std::ranges::count_if(tokens_, passes) > std::ssize(tokens_);
  }

  /// The only two that hold tags, or else the last two before any scores.
  void find_columns() {
    std::vector<std::size_t> of_tags;
    for (std::size_t column = 0; column < width_; ++column) {
      if (mostly(column, [](std::string_view text) { return is_tag(text); }))
        of_tags.push_back(column);
    }
    std::size_t last = 0;
    while (last + 2 < width_ && mostly(last, is_number)) ++last;
    columns_ = of_tags.size() == 2 ? Columns{of_tags[1], of_tags[0]} : Columns{last + 1, last};
  }

  void take_columns() {
    for (std::size_t i = 0; i < columns_.size(); ++i) {
      const std::int64_t column = options_.columns[i];
      columns_[i] = column < 0 ? -column - 1 : static_cast<std::int64_t>(width_) - column;
    }
    if (columns_[0] != columns_[1] && std::ranges::max(columns_) < width_) return;
    throw InputError(fmt::format(
        "{}: expected two of its {} columns as --columns, got {}. Count them from 1, or from -1 at "
        "the end.",
        path_, width_, fmt::join(options_.columns, " and ")));
  }

  /// Tags such as "LOCATION", in a file where none has both a prefix and a type.
  void find_bare_types() {
    if (options_.scheme || width_ < 2) return;
    std::map<std::string_view, std::size_t> counts;
    for (const ConllLine* line : tokens_) {
      if (line->columns.size() != width_) continue;
      for (const std::size_t column : columns_) ++counts[line->from_end(column)];
    }
    const auto texts = std::views::keys(counts);
    if (!detail::lack_prefixes(texts)) return;
    std::ranges::copy_if(texts, std::inserter(bare_types_, bare_types_.end()), may_be_type);
    const auto is_rare = [&](std::size_t column) {
      const std::string_view text = tokens_.front()->from_end(column);
      return text != "O" && counts[text] == 1;
    };
    if (tokens_.size() > 1 && std::ranges::all_of(columns_, is_rare)) {
      fail(*tokens_.front(),
           "expected a tag, got two that no other line has. If this is a header, "
           "start it with \"# \". " +
               std::string(kRemedy));
    }
  }

  /// Columns of different things, such as lemmas and parts of speech, have little in common.
  void confirm_columns() {
    std::set<std::string_view> predicted;
    for (const ConllLine* line : tokens_) predicted.insert(line->from_end(columns_[1]));
    const auto numbers =
        fmt::format("columns {} and {}", width_ - columns_[0], width_ - columns_[1]);
    if (!mostly(columns_[0], [&](std::string_view tag) { return predicted.contains(tag); })) {
      throw InputError(
          fmt::format("{}: expected the same kind of tags in {}, got '{}' and '{}'. {}", path_,
                      numbers, detail::quotable(tokens_[0]->from_end(columns_[0])),
                      detail::quotable(tokens_[0]->from_end(columns_[1])), kRemedy));
    }
    if (columns_ == kLastTwo) return;
    text_.warnings.push_back(
        fmt::format("{}: took {} for the true and the predicted tags. --columns chooses them.",
                    path_, numbers));
  }

  /// A token has a tag in its place, and is no "# text = ...".
  [[nodiscard]] bool is_comment(const ConllLine& line) const {
    const auto has_tag = [&](std::size_t column) {
      return is_tag(line.from_end(column)) || bare_types_.contains(line.from_end(column));
    };
    const bool is_hashtag =
        !bare_types_.empty() && line.columns[0].size() > 1 && line.columns.size() == width_;
    return may_be_comment(line) && !is_hashtag &&
           (std::ranges::none_of(columns_, has_tag) ||
            (line.columns.size() > 2 && line.columns[2] == "="));
  }

  std::string tag_in(const ConllLine& line, std::size_t column) {
    const std::string_view text = line.from_end(column);
    const bool is_bare = !bare_types_.empty() && text != "O";
    if (is_bare ? !bare_types_.contains(text) && !(may_be_comment(line) && may_be_type(text))
                : !is_tag(text, options_.scheme)) {
      fail(line,
           fmt::format("expected a tag (O, or one of {} and a type, as in I-PER), got '{}'. {}",
                       fmt::join(detail::notation_of(options_.scheme).prefixes, ", "),
                       detail::quotable(text), kRemedy));
    }
    return *text_.tags.insert((is_bare ? "I-" : "") + std::string(text)).first;
  }

  /// A line that has lost or gained a column could pass off another column as the truth.
  void require_width(const ConllLine& line) const {
    const bool is_from_start = std::ranges::any_of(options_.columns, [](int n) { return n > 0; });
    const bool is_wider = line.columns.size() > width_;
    if (line.columns.size() == width_ || (is_wider && !is_from_start)) return;
    const auto usual =
        std::ranges::find(tokens_, width_, [](auto* each) { return each->columns.size(); });
    fail(line,
         fmt::format("expected {} columns, as on line {}, got {}. {}", width_, (*usual)->number,
                     line.columns.size(),
                     is_wider ? "For tokens with spaces, count the --columns from -1 at the end."
                              : "Fill in the missing column."));
  }

  const std::string& path_;
  const ConllOptions& options_;
  std::vector<ConllLine> lines_;
  /// The lines that cannot be comments, and the number of columns that most of them have.
  std::vector<const ConllLine*> tokens_;
  std::size_t width_ = 0;
  Columns columns_ = kLastTwo;
  std::set<std::string_view> bare_types_;
  TaggedText text_;
};

}  // namespace

TaggedText read_conll(const std::string& path, const ConllOptions& options) {
  const std::string content = read_text(path);
  return ConllReader(path, options, split_lines(content))
      .read(!content.ends_with('\n') && !content.ends_with('\r'));
}

}  // namespace lockstep::score
