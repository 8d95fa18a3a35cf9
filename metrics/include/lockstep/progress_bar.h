#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include <lockstep/export.h>

namespace lockstep {

/// A progress bar on standard error. It redraws in place on a terminal, under `lockstep run` too,
/// and else writes a line every five seconds. It does not communicate.
class LOCKSTEP_API ProgressBar {
 public:
  /// Make it `visible` on one rank only.
  ProgressBar(std::string title, std::int64_t total, bool visible);

  /// Cheap enough to call in every step.
  void show(std::int64_t done, std::string_view note = {});

 private:
  std::string title_;
  std::int64_t total_;
  bool visible_;
  std::chrono::steady_clock::time_point start_;
  std::chrono::steady_clock::time_point drawn_;
};

}  // namespace lockstep
