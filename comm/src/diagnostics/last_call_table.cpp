#include "comm/src/diagnostics/last_call_table.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include <fmt/format.h>

#include "comm/internal/launcher/cores.h"
#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

/// The last character stays zero, so that a reader finds an end even in the middle of a write.
template <std::size_t N>
void assign(std::array<char, N>& name, std::string_view text) {
  name[text.copy(name.data(), N - 1)] = '\0';
}

}  // namespace

LastCallTable::LastCallTable(const Bootstrap& ranks, const Bootstrap& machine)
    : neighbours_(machine.members()),
      entries_(machine.size() > 1 ? SharedMemory::create(machine, sizeof(Entry)) : nullptr) {
  Name host{};
  assign(host, own_host_name());
  hosts_ = ranks.all_gather(host);
  if (!entries_) return;
  own_ = reinterpret_cast<Entry*>(entries_->share(machine.rank()));
  own_->process = getpid();
}

void LastCallTable::note(const CollectiveCall& call) {
  if (own_ == nullptr || is_noting_.test_and_set(std::memory_order_acquire)) return;
  assign(own_->operation, call.operation);
  assign(own_->label, call.site.label);
  if (noted_file_ != call.site.file()) {
    noted_file_ = call.site.file();
    assign(own_->file, file_name_of(call.site));
  }
  own_->line = call.site.line();
  is_noting_.clear(std::memory_order_release);
}

std::optional<std::string> LastCallTable::last_call_of(int rank) const {
  const auto place = std::ranges::find(neighbours_, rank);
  if (!entries_ || place == neighbours_.end()) return std::nullopt;
  const Entry& entry = *reinterpret_cast<const Entry*>(
      entries_->share(static_cast<int>(place - neighbours_.begin())));
  const std::string label =
      entry.label[0] != '\0' ? fmt::format(" \"{}\"", entry.label.data()) : "";
  return fmt::format("{}{} at {}:{}", entry.operation.data(), label, entry.file.data(), entry.line);
}

void LastCallTable::leave() {
  if (own_ != nullptr) own_->has_left = true;
}

std::optional<int> LastCallTable::find_ended(std::span<const int> among) const {
  for (int place = 0; entries_ && place < std::ssize(neighbours_); ++place) {
    if (!among.empty() && !std::ranges::binary_search(among, neighbours_[place])) continue;
    const Entry& entry = *reinterpret_cast<const Entry*>(entries_->share(place));
    if (entry.has_left) return neighbours_[place];
    const pid_t process = entry.process;
    // Unlike `kill`, this also tells a process that its parent has yet to collect.
    struct stat status{};
    if (process != 0 && stat(fmt::format("/proc/{}/exe", process).c_str(), &status) != 0 &&
        errno == ENOENT)
      return neighbours_[place];
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
