#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include <lockstep/tagging.h>

namespace lockstep::detail {

struct Tag {
  /// 'O', 'B', 'I', 'E' or 'S'.
  char role;
  /// Indexes `TagSet::types()`; -1 for 'O'.
  int type;
};

struct Entity {
  std::size_t start;
  std::size_t end;
  int type;

  auto operator<=>(const Entity&) const = default;
};

/// The meaning of a tagger's classes, and the entities that a run of them spells.
class TagSet {
 public:
  /// Throws for a name that is no tag, or none of the scheme.
  TagSet(const std::vector<std::string>& names, std::optional<TagScheme> strict);

  [[nodiscard]] std::int64_t size() const { return std::ssize(tags_); }
  /// Sorted.
  [[nodiscard]] const std::vector<std::string>& types() const { return types_; }
  [[nodiscard]] std::optional<std::int64_t> find(const std::string& name) const;

  /// In the order of the sentence, whose classes must be below `size()`.
  [[nodiscard]] std::vector<Entity> entities(std::span<const std::int64_t> sentence) const;

 private:
  std::optional<TagScheme> strict_;
  std::vector<Tag> tags_;
  std::vector<std::string> types_;
  std::unordered_map<std::string, std::int64_t> classes_;
};

}  // namespace lockstep::detail
