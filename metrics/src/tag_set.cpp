#include "metrics/src/tag_set.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/errors.h"
#include "metrics/src/tag_notation.h"

namespace lockstep::detail {
namespace {

constexpr Tag kOutside{'O', -1};

std::string type_of(const std::string& name) {
  return name.size() > 2 ? name.substr(2) : "_";
}

bool is_open(Tag tag) {
  return tag.role == 'B' || tag.role == 'I';
}

/// Whether `tag` belongs to the entity of the tag `before` it. All schemes agree on this.
bool continues(Tag before, Tag tag) {
  return is_open(before) && (tag.role == 'I' || tag.role == 'E') && before.type == tag.type;
}

// Where IOB1 and IOE1 leave room for doubt, the next two decide as seqeval does.

bool may_start(TagScheme scheme, Tag before, Tag first) {
  switch (scheme) {
    case TagScheme::iob1:
      return first.role == 'I' || before.type == first.type;
    case TagScheme::ioe1:
      return first.role == 'I' || (before.role == 'E' && before.type == first.type);
    case TagScheme::ioe2:
      return true;
    default:
      return first.role == 'B' || first.role == 'S';
  }
}

bool may_end(TagScheme scheme, Tag last, Tag after) {
  switch (scheme) {
    case TagScheme::iob1:
      return last.role == 'I' || after.role != 'B' || last.type == after.type;
    case TagScheme::ioe1:
      return last.role == 'I' || last.type == after.type;
    case TagScheme::iob2:
      return true;
    default:
      return !is_open(last);
  }
}

}  // namespace

TagSet::TagSet(const std::vector<std::string>& names, std::optional<TagScheme> strict)
    : strict_(strict) {
  if (names.empty())
    throw_locally("Tagging", "expected tags, got none. Name each class in `tags`.");
  const Notation notation = notation_of(strict);
  // Among parts of speech, "_" stands for none.
  const auto is_type = [](const std::string& name) {
    return name == "O" || name == "_" || may_be_type(name);
  };
  const bool are_types = !strict && lack_prefixes(names) && std::ranges::all_of(names, is_type);
  std::vector<std::string> prefixed;
  std::set<std::string> types;
  for (const std::string& name : names) {
    if (!classes_.emplace(name, std::ssize(classes_)).second) {
      throw_locally("Tagging", fmt::format("the tag '{}' is listed twice. Remove one.", name));
    }
    const std::string& tag = prefixed.emplace_back(are_types && name != "O" ? "I-" + name : name);
    if (tag == "O") continue;
    if (!is_tag(tag, strict)) {
      throw_locally("Tagging",
                    fmt::format("expected {} tags: O, or one of {} and a type, as in I-PER; got "
                                "'{}'. Correct the tags or the scheme.",
                                notation.name, fmt::join(notation.prefixes, ", "), name));
    }
    types.insert(type_of(tag));
  }
  types_.assign(types.begin(), types.end());
  for (const std::string& name : prefixed) {
    const char role = name[0] == 'L' ? 'E' : name[0] == 'U' ? 'S' : name[0];
    const auto type = std::ranges::lower_bound(types_, type_of(name)) - types_.begin();
    tags_.push_back(role == 'O' ? kOutside : Tag{role, static_cast<int>(type)});
  }
}

std::optional<std::int64_t> TagSet::find(const std::string& name) const {
  const auto found = classes_.find(name);
  return found != classes_.end() ? std::optional(found->second) : std::nullopt;
}

std::vector<Entity> TagSet::entities(std::span<const std::int64_t> sentence) const {
  const auto tag_at = [&](std::size_t position) {
    return position < sentence.size() ? tags_[sentence[position]] : kOutside;
  };
  std::vector<Entity> found;
  for (std::size_t start = 0, end = 1; start < sentence.size(); start = end++) {
    const Tag first = tag_at(start);
    if (first.role == 'O') continue;
    const Tag before = start > 0 ? tag_at(start - 1) : kOutside;
    if (strict_ && !may_start(*strict_, before, first)) continue;
    while (continues(tag_at(end - 1), tag_at(end))) ++end;
    if (!strict_ || may_end(*strict_, tag_at(end - 1), tag_at(end))) {
      found.push_back({start, end, first.type});
    }
  }
  return found;
}

}  // namespace lockstep::detail
