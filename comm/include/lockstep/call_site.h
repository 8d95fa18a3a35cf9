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

  std::string label;
  std::source_location where;
};

}  // namespace lockstep
