#include "comm/src/util/text.h"

#include <algorithm>
#include <cstdio>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::detail {
namespace {

constexpr std::string_view kDepartureRemedy =
    "Every rank must make the same calls before it returns from main.";

}  // namespace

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

std::string_view file_name_of(const std::source_location& where) {
  const std::string_view path = where.file_name();
  return path.substr(path.rfind('/') + 1);
}

std::string describe(const std::source_location& where) {
  return fmt::format("{}:{}", file_name_of(where), where.line());
}

std::string explain_departure(std::span<const int> finished, std::span<const int> waiting,
                              std::string_view call) {
  return fmt::format("lockstep: {} finished while {} {} in {}. {}", describe_ranks(finished),
                     describe_ranks(waiting), waiting.size() == 1 ? "waits" : "wait", call,
                     kDepartureRemedy);
}

bool is_about_departure(std::string_view message) {
  return message.ends_with(kDepartureRemedy);
}

std::string_view cause_of(const std::exception& error) {
  constexpr std::string_view kPrefix = "lockstep: ";
  std::string_view text = error.what();
  if (text.starts_with(kPrefix)) text.remove_prefix(kPrefix.size());
  text = text.substr(0, text.find("\nException raised from"));
  return text.empty() ? kNoMessage : text;
}

void notify(std::string_view message) {
  std::fputs(fmt::format("lockstep: {}\n", message).c_str(), stderr);
}

}  // namespace lockstep::detail
