#include "launch/src/run/relay.h"

#include <unistd.h>

namespace lockstep::launch {

Relay::Relay(int stream, std::string tag, int log)
    : stream_(stream),
      tag_(std::move(tag)),
      log_(log),
      channel_(stream == STDOUT_FILENO ? make_terminal() : make_pipe()) {}

void Relay::connect() const {
  dup2(channel_.writer.get(), stream_);
}

void Relay::pass_on(int descriptor, std::string_view text) {
  if (const int error = write_all(descriptor, text); error_ == 0) error_ = error;
}

std::size_t Relay::pump() {
  constexpr std::size_t kLongestLine = 1 << 16;
  const std::string piece = read_some(channel_.reader);
  if (log_ >= 0) pass_on(log_, piece);
  if (tag_.empty()) {
    // Whole lines, so that the ranks' do not mix; but a prompt or a progress bar is not held back.
    unfinished_ += piece;
    const bool has_more = unfinished_.size() < kLongestLine && is_ready(reader(), POLLIN);
    const std::size_t length = has_more ? unfinished_.rfind('\n') + 1 : unfinished_.size();
    pass_on(stream_, std::string_view(unfinished_).substr(0, length));
    unfinished_.erase(0, length);
    return piece.size();
  }
  // One write for each line, so that the ranks' lines do not mix. A progress bar's end in '\r'.
  char previous = unfinished_.empty() ? '\0' : unfinished_.back();
  for (const char letter : piece) {
    const bool ends_bar = previous == '\r' && letter != '\n';
    if (ends_bar || unfinished_.size() >= kLongestLine)
      pass_on(stream_, tag_ + std::exchange(unfinished_, {}));
    unfinished_ += previous = letter;
    if (letter == '\n') pass_on(stream_, tag_ + std::exchange(unfinished_, {}));
  }
  return piece.size();
}

void Relay::flush() {
  // Bounded, since a child of the program may still be writing.
  for (int pieces = 0; pieces < 64 && pump() > 0;) ++pieces;
  if (!unfinished_.empty())
    pass_on(stream_, tag_ + std::exchange(unfinished_, {}) + (tag_.empty() ? "" : "\n"));
}

}  // namespace lockstep::launch
