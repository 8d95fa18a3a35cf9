#include "tests/mock_cuda/report.h"

#include <sysexits.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "tests/mock_cuda/settings.h"

namespace mock {
namespace {

std::mutex mutex;
auto& counters = *new std::map<std::string, std::int64_t>{{"complaints", 0}};
auto& complaints = *new std::set<std::string>;
/// Unset until a test first asks for it.
auto& nccl_calls = *new std::optional<std::string>;

void say(const std::string& text) {
  static std::FILE* const file = std::fopen(setting("MOCK_CUDA_LOG").c_str(), "ae");
  std::FILE* const log = file != nullptr ? file : stderr;
  std::fprintf(log, "mock[%s] %s\n", rank().empty() ? "0" : rank().c_str(), text.c_str());
  std::fflush(log);
}

}  // namespace

void count(const char* counter, std::int64_t amount, const std::string& detail) {
  static const bool traces = setting("MOCK_CUDA_TRACE") == "1";
  const std::scoped_lock lock(mutex);
  counters[counter] += amount;
  if (traces && !detail.empty()) say(counter + (" " + detail));
}

void count_peak(const char* counter, std::int64_t value) {
  const std::scoped_lock lock(mutex);
  counters[counter] = std::max(counters[counter], value);
}

void note_nccl_call(const std::string& call) {
  const std::scoped_lock lock(mutex);
  if (nccl_calls) *nccl_calls += call + '\n';
}

void complain(const std::string& text) {
  const std::scoped_lock lock(mutex);
  ++counters["complaints"];
  if (complaints.insert(text).second) say("COMPLAINT: " + text);
}

void finish_report(int exit_status) {
  const std::scoped_lock lock(mutex);
  std::string line = "counts";
  for (const auto& [name, value] : counters) line += " " + name + "=" + std::to_string(value);
  say(line);
  if (exit_status != 0 || complaints.empty()) return;
  std::fflush(nullptr);
  std::_Exit(EX_SOFTWARE);
}

}  // namespace mock

std::int64_t mock_cuda_count(const char* counter) {
  const std::scoped_lock lock(mock::mutex);
  return mock::counters.contains(counter) ? mock::counters.at(counter) : 0;
}

const char* mock_cuda_take_nccl_calls() {
  static auto& taken = *new std::string;
  const std::scoped_lock lock(mock::mutex);
  taken = std::exchange(mock::nccl_calls, "").value_or("");
  return taken.c_str();
}
