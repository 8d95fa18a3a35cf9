#pragma once

#include <exception>
#include <source_location>
#include <span>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// "rank 1", or "ranks 0, 2-5", for ascending ranks. A long list is cut short.
std::string describe_ranks(std::span<const int> ranks);

/// Text from a file, fit for a message: short, and without control characters.
std::string quotable(std::string_view text);

/// "'a', 'b' and 3 more", with at most `most` of them.
std::string quote_names(std::span<const std::string> names, std::size_t most = 6);

/// Without its folders.
std::string_view file_name_of(const std::source_location& where);

/// "train.cpp:42".
std::string describe(const std::source_location& where);

inline constexpr std::string_view kNoMessage =
    "an exception without a message was thrown. A debugger's `catch throw` shows where.";

/// An exception's message, fit to be quoted in another: without our prefix or LibTorch's backtrace,
/// and never empty.
std::string_view cause_of(const std::exception& error);

/// The message for ranks whose programs have ended while others wait for them in `call`.
std::string explain_departure(std::span<const int> finished, std::span<const int> waiting,
                              std::string_view call);
bool is_about_departure(std::string_view message);

/// Writes one line to standard error, in one piece.
void notify(std::string_view message);

}  // namespace lockstep::detail
