#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include <lockstep/call_site.h>

namespace lockstep::detail {

/// "rank 1", or "ranks 0, 2-5", for ascending ranks. A long list is cut short.
std::string describe_ranks(std::span<const int> ranks);

/// With a question mark for each control character, which a terminal would obey.
std::string printable(std::string_view text);

/// Text from a file, fit for a message: short, and printable.
std::string quotable(std::string_view text);

/// "'a', 'b' and 3 more", with at most `most` of them.
std::string quote_names(std::span<const std::string> names, std::size_t most = 6);

/// Without its folders.
std::string_view file_name_of(const CallSite& site);

/// Whether messages are for a Python program.
inline bool speaks_python = false;

/// Code that a message shows, as the program's language writes it.
inline std::string_view spelled(std::string_view cpp, std::string_view python) {
  return speaks_python ? python : cpp;
}
/// The same for a name, such as "Checkpoints::save".
std::string spelled(std::string_view name);

/// "train.cpp:42", or "train.py:42, through accelerate/state.py:7".
std::string describe(const CallSite& site);

/// Who can act on a message: nobody needs to, or the program's author should change it.
enum class MessageKind { notice, advice };

/// Takes every message that is not an exception, from any thread. By default it writes each to
/// standard error, in one piece. Replace it before the `World` is made.
std::function<void(std::string_view, MessageKind)>& message_sink();

inline void notify(std::string_view message) {
  message_sink()(message, MessageKind::notice);
}

inline void advise(std::string_view message) {
  message_sink()(message, MessageKind::advice);
}

}  // namespace lockstep::detail
