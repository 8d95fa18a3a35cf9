#pragma once

#include <cstddef>
#include <source_location>
#include <string>
#include <utility>

namespace lockstep {

/// The last argument of every collective call: where it was made, and an optional label.
///
/// Leave it out, or pass a string: `world.barrier("after saving")`. Ranks must agree on the label,
/// which tells apart calls that look alike. The source line only goes into error messages.
struct CallSite {
  // NOLINTBEGIN(google-explicit-constructor): a string stands for a labelled call site.
  CallSite(std::source_location where = std::source_location::current()) : where(where) {}
  CallSite(const char* label, std::source_location where = std::source_location::current())
      : label(label), where(where) {}
  CallSite(std::string label, std::source_location where = std::source_location::current())
      : label(std::move(label)), where(where) {}
  /// Or a stray 0, as in `all_gather(tensor, 0)`, would pass for a label.
  CallSite(int) = delete;
  CallSite(std::nullptr_t) = delete;
  // NOLINTEND(google-explicit-constructor)

  /// A line in another language's source. `file` must live as long as the process.
  static CallSite at(const char* file, int line) {
    CallSite site;
    site.other_file = file;
    site.other_line = line;
    return site;
  }

  [[nodiscard]] const char* file() const { return other_file ? other_file : where.file_name(); }
  [[nodiscard]] int line() const {
    return other_file ? other_line : static_cast<int>(where.line());
  }

  std::string label;
  std::source_location where;
  const char* other_file = nullptr;
  int other_line = 0;
  /// Where a library has made the call on behalf of that line, if one has.
  const char* library_file = nullptr;
  int library_line = 0;
};

}  // namespace lockstep
