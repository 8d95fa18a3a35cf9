#include "comm/src/diagnostics/last_call_table.h"

#include <unistd.h>

#include <algorithm>

#include <fmt/format.h>

#include "comm/src/util/text.h"

namespace lockstep::detail {
namespace {

/// The last character stays zero, so that a reader finds an end even in the middle of a write.
template <std::size_t N>
void assign(std::array<char, N>& name, std::string_view text) {
  name[text.copy(name.data(), N - 1)] = '\0';
}

}  // namespace

LastCallTable::LastCallTable(const MpiComm& ranks, const MpiComm& machine)
    : neighbours_(machine.all_gather(ranks.rank())),
      entries_(machine.size() > 1 ? SharedMemory::create(machine, sizeof(Entry)) : nullptr) {
  Name host{};
  gethostname(host.data(), host.size() - 1);
  hosts_ = ranks.all_gather(host);
  if (entries_) own_ = reinterpret_cast<Entry*>(entries_->share(machine.rank()));
}

void LastCallTable::note(const CollectiveCall& call) {
  if (own_ == nullptr) return;
  const std::source_location& where = call.site.where;
  assign(own_->operation, call.operation);
  assign(own_->label, call.site.label);
  if (std::exchange(noted_file_, where.file_name()) != where.file_name()) {
    assign(own_->file, file_name_of(where));
  }
  own_->line = where.line();
}

std::optional<std::string> LastCallTable::last_call_of(int rank) const {
  const auto place = std::ranges::find(neighbours_, rank);
  if (!entries_ || place == neighbours_.end()) return std::nullopt;
  const Entry entry = *reinterpret_cast<const Entry*>(
      entries_->share(static_cast<int>(place - neighbours_.begin())));
  const std::string label =
      entry.label[0] != '\0' ? fmt::format(" \"{}\"", entry.label.data()) : "";
  return fmt::format("{}{} at {}:{}", entry.operation.data(), label, entry.file.data(), entry.line);
}

}  // namespace lockstep::detail
