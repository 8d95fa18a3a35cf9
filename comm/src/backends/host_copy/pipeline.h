#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "comm/internal/streams.h"
#include "comm/src/backends/platform.h"
#include "comm/src/bootstrap/shared_memory.h"

namespace lockstep::detail {

/// Moves bytes between the GPUs of one machine in pieces, through pinned memory that the ranks
/// share. One stream copies a piece out to the next of this rank's slots, while another copies the
/// other ranks' earlier ones in, so both copy engines work at once.
///
/// The streams themselves write and await counters in that memory, so a whole exchange is enqueued
/// at once. No wait is for work that is enqueued later, so a GPU that runs the two streams in turn
/// cannot deadlock.
class Pipeline {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// Enqueues the use of what each rank has sent this one from `start` on. The other ranks' pieces
  /// are on the host, and have the full width; this rank's is a slice of what it passed, if any.
  using Receive =
      std::function<void(std::int64_t start, std::int64_t width, const Tensors& pieces)>;

  static constexpr std::int64_t kSlotBytes = 4 << 20;
  static constexpr std::uint32_t kSlots = 4;
  static constexpr std::int64_t kCountersBytes = 4096;
  static constexpr std::int64_t kShareBytes = kCountersBytes + kSlots * kSlotBytes;

  /// `memory` has `kShareBytes` for each of `ranks`. Throws if the device cannot use it.
  Pipeline(std::shared_ptr<SharedMemory> memory, const Bootstrap& ranks, at::Device device);

  /// Enqueues on the current stream. `sent` holds bytes for each rank, or one tensor for all; an
  /// undefined one is nothing. All ranks pass as many, and the `longest` of any rank's.
  void exchange(const Tensors& sent, std::int64_t longest, const Receive& receive);

  /// Whether another rank has cancelled its work. This rank's then never ends by itself.
  [[nodiscard]] bool is_cancelled() const;
  /// Makes that so for the other ranks, if this one has unfinished work.
  void warn_peers();
  /// After that. Returns once the enqueued work has ended, with undefined results, or else after a
  /// few seconds. Only the first call does anything.
  void cancel();
  /// Gives back the memory, unless the device may still use it.
  void release();

 private:
  enum Counter {
    written,    ///< The pieces that the rank has put in its slots.
    read,       ///< Those that it has taken from all the others' slots.
    cancelled,  ///< Below zero once another rank has cancelled.
    probe       ///< For the test of the device's operations on counters.
  };

  [[nodiscard]] std::ptrdiff_t offset_of(int rank, Counter counter) const;
  [[nodiscard]] std::atomic_ref<std::uint32_t> on_host(int rank, Counter counter) const;
  void publish(c10::Stream stream, Counter counter) const;
  void await_others(c10::Stream stream, Counter counter, std::uint32_t value) const;
  /// Part of a rank's slot in this round.
  [[nodiscard]] at::Tensor slot(int rank, std::int64_t start, std::int64_t bytes) const;
  /// Throws unless a stream waits for what the host writes, and the host sees what it writes.
  void test_counters();
  /// Asks the counters, and not CUDA, which may block.
  [[nodiscard]] bool has_read_all();
  [[nodiscard]] bool is_idle();

  std::shared_ptr<SharedMemory> memory_;
  int rank_;
  int size_;
  const Platform& platform_ = *current_platform();
  /// The memory, at the device's address for it.
  std::shared_ptr<std::byte> pinned_;
  c10::Stream outgoing_;
  std::atomic<std::uint32_t> round_ = 0;
  std::atomic<bool> has_cancelled_ = false;
  /// Held while an exchange is enqueued.
  std::mutex mutex_;
  /// Null if the last one was cut short.
  std::shared_ptr<c10::Event> end_;
};

}  // namespace lockstep::detail
