#pragma once

#include <array>
#include <cstdint>
#include <map>

#include "comm/src/backends/chunked_backend.h"
#include "comm/src/backends/shm/shm_channel.h"

namespace lockstep::detail {

/// Moves large parts with one copy: each rank has the kernel read them from the senders' memory.
///
/// Two copies through the outboxes can be faster, since those stay in the cache and keep the sender
/// busy too. Which way wins depends on the processor, the size and the direction, by up to a factor
/// of two either way, so rank 0 times both as the job runs. Both ways give the same bytes.
class DirectReads {
 public:
  DirectReads(ShmChannel& channel, int rank) : channel_(channel), rank_(rank) {}

  /// Collective. As `ChunkedBackend::move`. Calls `use_outboxes` where that is faster, and from
  /// the first time that the kernel refuses any rank a read, as it does under Yama or Docker's
  /// filter.
  void move(const Parts& received, const Parts& sent, std::size_t longest,
            c10::function_ref<void()> use_outboxes);

 private:
  /// The recent speed of both ways, for moves of one kind.
  class Trials {
   public:
    [[nodiscard]] bool next_is_direct();
    void record(bool is_direct, double seconds_per_byte);

   private:
    std::int64_t moves_ = 0;
    std::array<double, 2> seconds_per_byte_{};
  };

  /// Collective. After the ranks have exchanged their offers. False if any rank's read failed.
  [[nodiscard]] bool read_parts(const Parts& received, const Parts& sent);

  ShmChannel& channel_;
  int rank_;
  bool is_refused_ = false;
  /// By whether this rank and the last one send each other a part, and by the size's power of two.
  std::map<std::pair<bool, int>, Trials> trials_;
};

}  // namespace lockstep::detail
