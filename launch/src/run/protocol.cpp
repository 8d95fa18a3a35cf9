#include "launch/src/run/protocol.h"

#include <sstream>
#include <stdexcept>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace lockstep::launch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Host, name, ranks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LaunchSpec, placement, master_address, master_port, restarts,
                                   grace_seconds, tag_output)

namespace {

/// mpirun takes a lone colon for a separator, and picks its own flags from anywhere.
constexpr char kPrefix = '=';

constexpr std::string_view kMark = "\x1elockstep ";

}  // namespace

Arguments encode(const LaunchSpec& spec) {
  // Paths and arguments stay out of the JSON, since they need not be UTF-8.
  Arguments words{nlohmann::json(spec).dump(), spec.log_dir};
  words.insert(words.end(), spec.program.begin(), spec.program.end());
  for (std::string& word : words) word.insert(word.begin(), kPrefix);
  return words;
}

LaunchSpec decode_spec(const Arguments& words) {
  if (words.size() < 3) throw std::runtime_error("this command is a part of `lockstep run`.");
  Arguments bare;
  for (const std::string& word : words) bare.push_back(word.substr(1));
  auto spec = nlohmann::json::parse(bare[0]).get<LaunchSpec>();
  spec.log_dir = bare[1];
  spec.program.assign(bare.begin() + 2, bare.end());
  return spec;
}

std::string encode(const Notice& notice) {
  return fmt::format("{}{} {} {} {}\n", kMark, static_cast<char>(notice.kind), notice.rank,
                     notice.status, notice.text);
}

std::string NoticeReader::feed(std::string_view piece,
                               const std::function<void(const Notice&)>& on_notice) {
  held_ += piece;
  std::string output;
  while (true) {
    const std::size_t start = std::min(held_.find(kMark.front()), held_.size());
    output += held_.substr(0, start);
    held_.erase(0, start);
    if (kMark.starts_with(held_)) return output;
    if (!held_.starts_with(kMark)) {
      output += held_.front();
      held_.erase(0, 1);
      continue;
    }
    const std::size_t end = held_.find('\n');
    if (end == std::string::npos) return output;

    std::istringstream fields(held_.substr(kMark.size(), end - kMark.size()));
    char kind = 0;
    fields >> kind;
    if (Notice notice{.kind = static_cast<Notice::Kind>(kind)};
        fields >> notice.rank >> notice.status) {
      std::getline(fields >> std::ws, notice.text);
      on_notice(notice);
    }
    held_.erase(0, end + 1);
  }
}

}  // namespace lockstep::launch
