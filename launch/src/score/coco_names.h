#pragma once

#include <map>
#include <string>

#include "launch/src/score/coco_values.h"

namespace lockstep::score {

/// Translates the ids of images or of categories, for results that come with tables of their own.
template <class Id>
class IdsByName {
 public:
  /// Entries without a name are known by their ids alone.
  void add_true(const Id& id, std::string_view name) {
    if (!name.empty()) true_names_[id] = name;
  }
  void add_result(const Id& id, std::string_view name) {
    if (!name.empty()) result_names_[id] = name;
  }

  /// The ground truth's id for the one that a detection has as its `member`.
  Id translate(const EntryValues& values, std::string_view member, const Id& id) {
    const auto own = result_names_.find(id);
    if (own == result_names_.end()) return id;
    const std::string& name = own->second;
    const auto same_id = true_names_.find(id);
    if (same_id != true_names_.end() && same_id->second == name) return id;
    if (true_ids_.empty()) {
      for (const auto& [each, path] : true_names_) true_ids_.emplace(last_part(path), each);
    }
    // The two files may have been written from different folders.
    const auto [first, last] = true_ids_.equal_range(last_part(name));
    for (auto match = first; match != last; ++match) {
      if (std::next(first) == last || true_names_.at(match->second) == name) return match->second;
    }
    if (same_id == true_names_.end() || last_part(same_id->second) == last_part(name)) return id;
    values.file.fail(
        values.place,
        fmt::format(
            "expected a \"{}\" whose name the ground truth has, got '{}', where its own with "
            "that id is '{}'. Correct the names, or if the ids agree, remove the results' table.",
            member, detail::quotable(name), detail::quotable(same_id->second)));
  }

 private:
  static std::string last_part(const std::string& path) {
    return path.substr(path.find_last_of("/\\") + 1);
  }

  std::map<Id, std::string> true_names_;
  std::map<Id, std::string> result_names_;
  /// By the last part of each name. It is filled at the first id that differs.
  std::multimap<std::string, Id> true_ids_;
};

}  // namespace lockstep::score
