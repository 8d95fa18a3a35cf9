#pragma once

#include <stdexcept>
#include <string>

namespace examples {

/// A fault in a user's file. The message starts with its place.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file's text without its byte-order mark, and with "\n" for any line ending. UTF-16 becomes
/// UTF-8; other bytes stay as they are.
std::string read_text(const std::string& path);

}  // namespace examples
