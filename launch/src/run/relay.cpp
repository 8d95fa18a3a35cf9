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

bool Relay::pump() {
  constexpr std::size_t kLongestLine = 1 << 16;
  const std::string piece = read_some(channel_.reader);
  if (log_ >= 0) write_all(log_, piece);
  if (tag_.empty()) {
    write_all(stream_, piece);
    return !piece.empty();
  }
  // One write for each line, so that the ranks' lines do not mix. A progress bar's end in '\r'.
  char previous = unfinished_.empty() ? '\0' : unfinished_.back();
  for (const char letter : piece) {
    const bool ends_bar = previous == '\r' && letter != '\n';
    if (ends_bar || unfinished_.size() >= kLongestLine)
      write_all(stream_, tag_ + std::exchange(unfinished_, {}));
    unfinished_ += previous = letter;
    if (letter == '\n') write_all(stream_, tag_ + std::exchange(unfinished_, {}));
  }
  return !piece.empty();
}

void Relay::flush() {
  // Bounded, since a child of the program may still be writing.
  for (int pieces = 0; pieces < 64 && pump();) ++pieces;
  if (!unfinished_.empty()) write_all(stream_, tag_ + std::exchange(unfinished_, {}) + '\n');
}

}  // namespace lockstep::launch
