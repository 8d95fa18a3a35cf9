#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/internal/collective_call.h"
#include "comm/src/bootstrap/shared_memory.h"

namespace lockstep::detail {

/// Which host each rank is on, and the last call of each rank of this machine. Calls are noted in
/// shared memory, where they can be read even if their rank is frozen.
class LastCallTable {
 public:
  /// Collective. `machine` is this machine's part of `ranks`.
  LastCallTable(const Bootstrap& ranks, const Bootstrap& machine);

  /// Cheap enough for every call. Of two threads that come at once, one is noted.
  void note(const CollectiveCall& call);

  [[nodiscard]] std::string host_of(int rank) const { return hosts_[rank].data(); }

  /// "barrier at train.cpp:42", for a rank of this machine.
  [[nodiscard]] std::optional<std::string> last_call_of(int rank) const;

  /// Notes that this rank makes no more calls, although its process may go on.
  void leave();

  /// A rank of this machine that has left, or whose process is gone; one `among` these, if there
  /// are any.
  [[nodiscard]] std::optional<int> find_ended(std::span<const int> among) const;

 private:
  using Name = std::array<char, 64>;

  struct Entry {
    Name operation;
    Name label;
    Name file;
    std::uint32_t line;
    std::atomic<pid_t> process;
    std::atomic<bool> has_left;
  };

  std::vector<Name> hosts_;
  std::vector<int> neighbours_;
  std::shared_ptr<SharedMemory> entries_;
  Entry* own_ = nullptr;
  std::atomic_flag is_noting_;
  const char* noted_file_ = nullptr;
};

}  // namespace lockstep::detail
