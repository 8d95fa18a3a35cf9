#include "comm/src/backends/host_copy/pipeline.h"

#include <algorithm>
#include <thread>

#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>

#include "comm/src/backends/run_detached.h"

namespace lockstep::detail {
namespace {

constexpr std::int64_t kLineBytes = 64;
constexpr std::chrono::milliseconds kNap(1);

/// Nothing comes in while the first piece goes out, so there should be several. But a copy of less
/// than a megabyte does not reach the link's speed.
std::int64_t piece_width(std::int64_t longest, int lanes) {
  const std::int64_t wanted = std::max<std::int64_t>(longest / 8, 1 << 20);
  return std::min(wanted, Pipeline::kSlotBytes / lanes) / kLineBytes * kLineBytes;
}

}  // namespace

Pipeline::Pipeline(std::shared_ptr<SharedMemory> memory, const Bootstrap& ranks, at::Device device)
    : memory_(std::move(memory)),
      rank_(ranks.rank()),
      size_(ranks.size()),
      pinned_(platform_.pin({memory_->share(0), memory_->share(size_)})),
      outgoing_(stream_from_pool(device)) {
  test_counters();
  end_ = std::make_shared<c10::Event>(device.type());
}

void Pipeline::test_counters() {
  const std::atomic_ref counter = on_host(rank_, probe);
  std::byte* const on_device = pinned_.get() + offset_of(rank_, probe);
  const auto reaches = [&](std::uint32_t value) {
    for (Stopwatch stopwatch; counter < value && stopwatch.read() < kLongestAbort;)
      std::this_thread::sleep_for(kNap);
    return counter >= value;
  };
  platform_.write_counter(outgoing_, on_device, 1);
  if (!reaches(1)) throw std::runtime_error("the host does not see what the GPU writes");
  platform_.await_counter(outgoing_, on_device, 2);
  platform_.write_counter(outgoing_, on_device, 3);
  std::this_thread::sleep_for(10 * kNap);
  if (counter.exchange(2) == 3) throw std::runtime_error("the GPU does not wait for a counter");
  if (reaches(3)) return;
  std::ignore = new std::pair(pinned_, memory_);  // As in `release`.
  throw std::runtime_error("the GPU does not see what the host writes");
}

std::ptrdiff_t Pipeline::offset_of(int rank, Counter counter) const {
  return memory_->share(rank) - memory_->share(0) + counter * kLineBytes;
}

std::atomic_ref<std::uint32_t> Pipeline::on_host(int rank, Counter counter) const {
  return std::atomic_ref(
      *reinterpret_cast<std::uint32_t*>(memory_->share(0) + offset_of(rank, counter)));
}

void Pipeline::publish(c10::Stream stream, Counter counter) const {
  platform_.write_counter(stream, pinned_.get() + offset_of(rank_, counter), round_ + 1);
}

void Pipeline::await_others(c10::Stream stream, Counter counter, std::uint32_t value) const {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_)
      platform_.await_counter(stream, pinned_.get() + offset_of(rank, counter), value);
  }
}

at::Tensor Pipeline::slot(int rank, std::int64_t start, std::int64_t bytes) const {
  std::byte* const begin = memory_->share(rank) + kCountersBytes + round_ % kSlots * kSlotBytes;
  return at::from_blob(begin + start, {bytes}, at::kByte);
}

void Pipeline::exchange(const Tensors& sent, std::int64_t longest, const Receive& receive) {
  const std::scoped_lock lock(mutex_);
  end_.reset();
  // A slot has a lane for each of the other ranks, or one for all.
  const int lanes = sent.size() > 1 ? size_ - 1 : 1;
  const std::int64_t width = piece_width(longest, lanes);
  const auto lane = [&](int from, int to) {
    return (to - from - 1 + size_) % size_ % lanes * width;
  };
  const c10::Stream incoming = current_stream(outgoing_.device());
  mark_stream(incoming.device())->block(outgoing_);

  Tensors pieces(size_);
  for (std::int64_t start = 0; start < longest; start += width, ++round_) {
    const auto piece_for = [&](int to) {
      const at::Tensor& whole = sent[to % sent.size()];
      return whole.defined() ? whole.slice(0, start, start + width) : whole;
    };
    await_others(outgoing_, read, round_ + 1 - kSlots);
    for (int step = 1; step <= lanes; ++step) {
      const c10::StreamGuard guard(outgoing_);
      const int to = (rank_ + step) % size_;
      if (const at::Tensor piece = piece_for(to); piece.defined())
        slot(rank_, lane(rank_, to), piece.numel()).copy_(piece, /*non_blocking=*/true);
    }
    publish(outgoing_, written);

    // What is received may replace what was sent.
    wait_for_stream(outgoing_);
    await_others(incoming, written, round_ + 1);
    for (int from = 0; from < size_; ++from)
      pieces[from] = from == rank_ ? piece_for(rank_) : slot(from, lane(from, rank_), width);
    receive(start, width, pieces);
    publish(incoming, read);
  }
  // No result may be used that rests on counters which a rank has forced.
  platform_.await_counter(incoming, pinned_.get() + offset_of(rank_, cancelled), 0);
  end_ = mark_stream(incoming.device());
}

bool Pipeline::is_cancelled() const {
  return on_host(rank_, cancelled) != 0;
}

bool Pipeline::is_idle() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  try {
    return lock && end_ && end_->query();
  } catch (const c10::Error&) {
    return false;  // The GPU has failed.
  }
}

bool Pipeline::has_read_all() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  // A rank that cancels forces the counters.
  return lock && end_ && !is_cancelled() && on_host(rank_, read) == round_;
}

void Pipeline::warn_peers() {
  if (has_cancelled_ || has_read_all()) return;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_) on_host(rank, cancelled) = UINT32_MAX;
  }
}

void Pipeline::cancel() {
  const bool awaits_others = !has_read_all();
  if (awaits_others) warn_peers();
  if (has_cancelled_.exchange(true)) return;
  // From another thread, since `is_idle` may block until the GPU has been freed. Again and again,
  // since the other ranks write these too.
  const std::jthread forcing([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kNap)) {
      on_host(rank_, cancelled) = 0;
      for (int rank = 0; awaits_others && rank < size_; ++rank)
        on_host(rank, written) = on_host(rank, read) = round_ + 1;
    }
  });
  for (Stopwatch stopwatch; !is_idle() && stopwatch.read() < kLongestAbort;)
    std::this_thread::sleep_for(kNap);
}

void Pipeline::release() {
  // Unpinning could wait for a stuck device for good.
  if (has_cancelled_ && !is_idle()) std::ignore = new std::pair(pinned_, memory_);
  pinned_.reset();
}

}  // namespace lockstep::detail
