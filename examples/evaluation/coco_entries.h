#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

// Reads the lists of a COCO file entry by entry, so that a large file never becomes a tree.

namespace examples {

/// What is not a number or a string is `std::monostate`. A boolean is 0 or 1.
using JsonScalar = std::variant<std::monostate, std::int64_t, double, std::string>;

/// One object of a list, without its nested members other than "bbox".
struct CocoEntry {
  /// "images", "annotations" or "categories"; empty where the file is just a list.
  std::string list;
  std::size_t index = 0;
  /// Those that are not null.
  std::vector<std::pair<std::string, JsonScalar>> members;
  std::vector<JsonScalar> bbox;

  /// Null if there is none.
  [[nodiscard]] const JsonScalar* find(std::string_view name) const;
  /// "annotations[3]".
  [[nodiscard]] std::string place() const;
};

/// Returns the names of the lists that the file has. Throws `InputError`.
std::set<std::string> for_each_entry(const std::string& path,
                                     const std::function<void(const CocoEntry&)>& visit);

}  // namespace examples
