#pragma once

#include <cstddef>
#include <memory>

#include "comm/src/bootstrap/bootstrap.h"

namespace lockstep::detail {

/// Zeroed memory that all ranks of one machine map, with an equal share for each.
///
/// It is an anonymous file that peers open through /proc, not one in /dev/shm: it has no name to
/// leave behind after a crash, and Docker's 64 MB limit does not apply. Unmapping is local, so a
/// tensor may keep it alive after the job has ended.
class SharedMemory {
 public:
  /// Collective. Null on every rank if one cannot map it; the first failure prints a notice,
  /// unless it is `essential`.
  static std::shared_ptr<SharedMemory> create(const Bootstrap& machine, std::size_t share_bytes,
                                              bool essential = false);

  SharedMemory(std::byte* base, std::size_t stride, int shares)
      : base_(base), stride_(stride), shares_(shares) {}
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  /// A rank's share, which starts on a page.
  [[nodiscard]] std::byte* share(int rank) const { return base_ + rank * stride_; }

  [[nodiscard]] bool share_holds(int rank, const std::byte* address) const {
    return std::less_equal{}(share(rank), address) && std::less{}(address, share(rank + 1));
  }

 private:
  std::byte* base_;
  std::size_t stride_;
  int shares_;
};

}  // namespace lockstep::detail
