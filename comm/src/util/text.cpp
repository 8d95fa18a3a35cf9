#include "comm/src/util/text.h"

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

std::string quotable(std::string_view text) {
  constexpr std::size_t kLongest = 300;
  std::string quote(text.substr(0, kLongest));
  std::ranges::replace_if(quote, [](unsigned char letter) { return letter < ' '; }, '?');
  return quote;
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
  return fmt::format("{}:{}", file_name_of(site), site.line());
}

std::function<void(std::string_view, MessageKind)>& message_sink() {
  // Never destroyed, since messages come at exit too.
  static auto* const sink = new std::function([](std::string_view text, MessageKind /*kind*/) {
    std::fputs(fmt::format("lockstep: {}\n", text).c_str(), stderr);
  });
  return *sink;
}

}  // namespace lockstep::detail
