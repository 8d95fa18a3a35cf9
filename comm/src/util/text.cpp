#include "comm/internal/text.h"

#include <algorithm>
#include <cstdio>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::detail {

std::string describe_ranks(std::span<const int> ranks) {
  constexpr std::size_t kMostRuns = 6;
  std::vector<std::string> runs;
  std::size_t first = 0;
  while (first < ranks.size() && runs.size() < kMostRuns) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(last == first ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
    first = last + 1;
  }
  if (first < ranks.size()) runs.push_back(fmt::format("and {} more", ranks.size() - first));
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(runs, ", "));
}

std::string printable(std::string_view text) {
  std::string shown;
  for (const unsigned char byte : text) {
    // UTF-8 has a second block of controls, from U+0080 to U+009F.
    const bool is_wide_control = byte >= 0x80 && byte < 0xa0 && shown.ends_with('\xc2');
    if (is_wide_control) shown.pop_back();
    shown += is_wide_control || byte < ' ' || byte == 0x7f ? '?' : static_cast<char>(byte);
  }
  return shown;
}

std::string quotable(std::string_view text) {
  constexpr std::size_t kLongest = 300;
  return printable(text.substr(0, kLongest));
}

std::string spelled(std::string_view name) {
  std::string text(name);
  for (std::size_t at = 0; speaks_python && (at = text.find("::", at)) != std::string::npos;)
    text.replace(at, 2, ".");
  return text;
}

std::string quote_names(std::span<const std::string> names, std::size_t most) {
  std::vector<std::string> quoted;
  for (const std::string& name : names.first(std::min(names.size(), most)))
    quoted.push_back(fmt::format("'{}'", quotable(name)));
  const std::size_t rest = names.size() - quoted.size();
  return fmt::format("{}{}", fmt::join(quoted, ", "),
                     rest > 0 ? fmt::format(" and {} more", rest) : "");
}

std::string_view file_name_of(const CallSite& site) {
  const std::string_view path = site.file();
  return path.substr(path.rfind('/') + 1);
}

std::string describe(const CallSite& site) {
  std::string text = fmt::format("{}:{}", file_name_of(site), site.line());
  if (site.library_file != nullptr)
    text += fmt::format(", through {}:{}", site.library_file, site.library_line);
  return text;
}

std::function<void(std::string_view, MessageKind)>& message_sink() {
  // Never destroyed, since messages come at exit too.
  static auto* const sink = new std::function([](std::string_view text, MessageKind /*kind*/) {
    std::fputs(fmt::format("lockstep: {}\n", text).c_str(), stderr);
  });
  return *sink;
}

}  // namespace lockstep::detail
