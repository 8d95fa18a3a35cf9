#include "examples/support/progress_bar.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include <fmt/format.h>

namespace examples {
namespace {

/// A rank's standard error is a pipe to the launcher, which says whether its own is a terminal.
bool is_watched() {
  return isatty(STDERR_FILENO) != 0 || std::getenv("LOCKSTEP_TERMINAL") != nullptr;
}

}  // namespace

ProgressBar::ProgressBar(std::string title, std::int64_t total, bool visible)
    : title_(std::move(title)), total_(total), visible_(visible) {}

void ProgressBar::advance(std::string_view note) {
  using namespace std::chrono_literals;
  constexpr std::int64_t kWidth = 30;
  const bool finished = ++done_ == total_;
  const auto now = Clock::now();
  if (!visible_ || (!finished && now - drawn_ < (is_watched() ? 100ms : 5000ms))) return;
  drawn_ = now;
  fmt::print(stderr, "{} [{:<{}}] {}/{}  {:.0f} s  {}{}", title_,
             std::string(kWidth * done_ / total_, '='), kWidth, done_, total_,
             std::chrono::duration<double>(now - start_).count(), note,
             is_watched() && !finished ? "\r" : "\n");
}

}  // namespace examples
