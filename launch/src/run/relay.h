#pragma once

#include <string>

#include "launch/src/processes.h"

namespace lockstep::launch {

/// Passes one stream of a program's output on, with a tag before each line and a copy for a log.
class Relay {
 public:
  /// `stream` is standard output or error. `tag` may be empty, and `log` negative.
  Relay(int stream, std::string tag, int log);

  /// In the program's process: makes the relay its stream.
  void connect() const;
  /// In the relay's process, once the program has started.
  void release_writer() { channel_.writer = Descriptor(); }

  [[nodiscard]] int reader() const { return channel_.reader.get(); }

  /// Passes on some of what has come. Returns how many bytes had.
  std::size_t pump();
  /// Passes on all that has come, even an unfinished line.
  void flush();

  [[nodiscard]] int stream() const { return stream_; }

  /// The `errno` of the first write that has failed, or 0.
  [[nodiscard]] int error() const { return error_; }

 private:
  void pass_on(int descriptor, std::string_view text);

  int stream_;
  std::string tag_;
  int log_;
  Channel channel_;
  std::string unfinished_;
  int error_ = 0;
};

}  // namespace lockstep::launch
