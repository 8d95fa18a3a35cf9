#include "launch/src/run/protocol.h"

#include <cerrno>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include <fmt/format.h>

namespace lockstep::launch {
namespace {

std::string mark_with(std::string_view token) {
  return fmt::format("\x1elockstep{} ", token);
}

}  // namespace

std::string encode(const Notice& notice, std::string_view token) {
  return fmt::format("{}{} {} {} {}\n", mark_with(token), static_cast<char>(notice.kind),
                     notice.rank, notice.status, notice.text);
}

Notice output_failure(int error) {
  if (error == EPIPE) return {.kind = Notice::Kind::failed, .status = 128 + SIGPIPE};
  return {.kind = Notice::Kind::failed,
          .status = 1,
          .text = fmt::format("cannot write the job's output on {}: {}. Send it elsewhere.",
                              own_host_name(), std::generic_category().message(error))};
}

NoticeReader::NoticeReader(std::string_view token) : mark_(mark_with(token)) {}

std::string NoticeReader::feed(std::string_view piece,
                               const std::function<void(const Notice&)>& on_notice) {
  held_ += piece;
  std::string output;
  while (true) {
    const std::size_t start = std::min(held_.find(mark_.front()), held_.size());
    output += held_.substr(0, start);
    held_.erase(0, start);
    if (mark_.starts_with(held_)) return output;
    if (!held_.starts_with(mark_)) {
      output += held_.front();
      held_.erase(0, 1);
      continue;
    }
    const std::size_t end = held_.find('\n');
    if (end == std::string::npos) return output;

    std::istringstream fields(held_.substr(mark_.size(), end - mark_.size()));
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
