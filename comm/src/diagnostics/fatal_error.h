#pragma once

#include <exception>
#include <functional>

#include "comm/src/bootstrap/bootstrap.h"

namespace lockstep::detail {

/// From now on, an exception that nothing catches goes to `exit_with_error`. A handler that the
/// program has set is left in place.
void report_uncaught_exceptions();

/// Collective among a machine's ranks. Lets them tell whether another has printed its error.
void share_fatal_errors(const Bootstrap& machine);

/// Prints an error that this rank is about to end on, unless it follows from one that another rank
/// has printed.
void print_fatal_error(const std::exception& error);

/// As `print_fatal_error`, for one that nothing has caught. Returns when the rank may exit.
/// `print`, if set, does the printing.
void announce_uncaught(const std::exception& error, const std::function<void()>& print = {});

/// Prints the error, and ends the process with status 1.
[[noreturn]] void exit_with_error(const std::exception& error);

}  // namespace lockstep::detail
