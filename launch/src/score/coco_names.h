#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "launch/src/score/coco_values.h"

namespace lockstep::score {

/// Paths are compared by their last parts, since two files may have been written from different
/// folders. Labels are compared whole.
enum class NameKind : std::uint8_t { label, path };

/// The names in one file's table of images or of categories.
template <class Id>
class NameTable {
 public:
  explicit NameTable(NameKind kind) : kind_(kind) {}

  /// Entries without a name are known by their ids alone.
  void add(const Id& id, std::string_view name) {
    if (!name.empty()) names_[id] = name;
  }

  /// Empty if there is none.
  [[nodiscard]] std::string_view name_of(const Id& id) const {
    const auto found = names_.find(id);
    return found == names_.end() ? std::string_view() : found->second;
  }

  /// The ids, in order, of the names that have the longest ending in common with `name`.
  std::span<const Id> closest_to(std::string_view name) {
    if (by_ending_.empty()) {
      for (const auto& [id, each] : names_) {
        for (const std::string& ending : endings_of(each)) by_ending_[ending].push_back(id);
      }
    }
    for (const std::string& ending : endings_of(name)) {
      if (const auto found = by_ending_.find(ending); found != by_ending_.end())
        return found->second;
    }
    return {};
  }

 private:
  /// The longest first.
  [[nodiscard]] std::vector<std::string> endings_of(std::string_view name) const {
    std::vector endings{std::string(name)};
    if (kind_ == NameKind::label) return endings;
    std::ranges::replace(endings.back(), '\\', '/');
    for (std::size_t slash = 0; (slash = endings.back().find('/')) != std::string::npos;)
      endings.push_back(endings.back().substr(slash + 1));
    return endings;
  }

  NameKind kind_;
  std::map<Id, std::string> names_;
  /// It is filled at the first id that differs.
  std::map<std::string, std::vector<Id>> by_ending_;
};

/// Translates the ids of images or of categories, for results that come with tables of their own.
template <class Id>
class IdsByName {
 public:
  explicit IdsByName(NameKind kind) : truth_(kind), results_(kind) {}

  void add_true(const Id& id, std::string_view name) { truth_.add(id, name); }
  void add_result(const Id& id, std::string_view name) { results_.add(id, name); }

  /// The ground truth's id for the one that a detection has as its `member`.
  Id translate(const EntryValues& values, std::string_view member, const Id& id) {
    const std::string_view name = results_.name_of(id);
    if (name.empty() || name == truth_.name_of(id)) return id;
    const std::span<const Id> matches = truth_.closest_to(name);
    std::string problem;
    if (matches.empty()) {
      if (truth_.name_of(id).empty()) return id;
      problem =
          fmt::format("where its own with that id is '{}'", detail::quotable(truth_.name_of(id)));
    } else if (matches.size() > 1) {
      if (std::ranges::binary_search(matches, id)) return id;
      problem = fmt::format("which fits {} of its names equally well", matches.size());
    } else {
      const std::string_view match = truth_.name_of(matches.front());
      const auto is_same = [&](const Id& other) { return results_.name_of(other) == name; };
      if (std::ranges::all_of(results_.closest_to(match), is_same)) return matches.front();
      problem = fmt::format("where another name fits its '{}' as well", detail::quotable(match));
    }
    values.file.fail(
        values.place,
        fmt::format("expected a \"{}\" whose name the ground truth has, got '{}', {}. "
                    "Correct the names, or if the ids agree, remove the results' table.",
                    member, detail::quotable(name), problem));
  }

 private:
  NameTable<Id> truth_;
  NameTable<Id> results_;
};

}  // namespace lockstep::score
