#pragma once

#include <span>
#include <string>
#include <string_view>

#include <lockstep/error.h>

namespace lockstep::detail {

/// This process's world rank, for messages.
inline int process_rank = 0;

/// Carries an exception of another language through the core.
struct ExternalException : std::runtime_error {
  ExternalException(std::string type, const std::string& message)
      : runtime_error(message), type(std::move(type)) {}

  /// Its name in that language.
  std::string type;
};

/// The name of the type of what was thrown.
std::string type_of(const std::exception_ptr& thrown);

inline constexpr std::string_view kNoMessage =
    "an exception without a message was thrown. A debugger's `catch throw` shows where.";

/// "ranks 0-1, in barrier at train.cpp:42: CAUSE", or as much of that as there is.
std::string summary_of(const Error::Details& details, bool with_ranks = true);

/// An exception's message, fit to be quoted in another: without our prefix or LibTorch's backtrace,
/// and never empty.
std::string summary_of(const std::exception& error, bool with_ranks = true);

template <class Thrown = Error>
[[noreturn]] void throw_error(const Error::Details& details) {
  throw Thrown("lockstep: " + summary_of(details), details);
}

/// For a call that does not communicate.
[[noreturn]] void throw_locally(std::string_view call, std::string cause);

/// Makes this process end with status 1 where it would have ended with 0.
void fail_at_exit();

/// For ranks whose programs have ended while others wait for them in `call`.
Error::Details explain_early_exit(const std::vector<int>& finished, std::span<const int> waiting,
                                  std::string_view call);

}  // namespace lockstep::detail
