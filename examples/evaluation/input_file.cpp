#include "examples/evaluation/input_file.h"

#include <iconv.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

#include <fmt/format.h>

namespace examples {
namespace {

/// Windows PowerShell writes this when output is redirected.
std::string from_utf16(const std::string& path, std::string bytes) {
  std::string text(bytes.size() * 2, '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) {
    throw InputError(fmt::format("{}: cannot read byte {} as UTF-16. Save the file as UTF-8.", path,
                                 bytes.size() - unread));
  }
  text.resize(text.size() - room);
  return text;
}

void unify_line_endings(std::string& text) {
  std::size_t end = text.find('\r');
  if (end == std::string::npos) return;
  for (std::size_t next = end; next < text.size();) {
    if (text[next] != '\r') {
      text[end++] = text[next++];
      continue;
    }
    // Text mode on Windows turns a "\r\n" into "\r\r\n", which is still one line ending.
    const std::size_t after = text.find_first_not_of('\r', next);
    if (after != std::string::npos && text[after] == '\n') {
      next = after;
    } else {
      for (; next < text.size() && text[next] == '\r'; ++next) text[end++] = '\n';
    }
  }
  text.resize(end);
}

}  // namespace

std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> chunk{};
  while (file) {
    file.read(chunk.data(), chunk.size());
    text.append(chunk.data(), file.gcount());
  }
  if (!file.eof()) throw InputError(fmt::format("{}: {}.", path, std::strerror(errno)));

  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = from_utf16(path, text);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.find('\0') != std::string::npos) {
    throw InputError(fmt::format(
        "{}: expected text, got binary data. Unpack the file, or save it as UTF-8.", path));
  }
  unify_line_endings(text);
  return text;
}

}  // namespace examples
