#include "comm/src/backends/shm/shm_channel.h"

#include <algorithm>

namespace lockstep::detail {

std::shared_ptr<ShmChannel> ShmChannel::create(const Bootstrap& machine, Waiter& waiter) {
  auto memory = SharedMemory::create(machine, 2 * sizeof(Slot));
  if (!memory) return nullptr;
  return std::make_shared<ShmChannel>(std::move(memory), machine.rank(), machine.size(), waiter);
}

void ShmChannel::publish() {
  ++round_;
  awaited_ = 0;
  slot(rank_, round_).round.store(round_, std::memory_order_release);
}

bool ShmChannel::all_published() {
  while (awaited_ < size_ && has_published(awaited_)) ++awaited_;
  return awaited_ == size_;
}

void ShmChannel::exchange() {
  publish();
  waiter_.wait(Waiter::For::data, [this] { return all_published(); }, [this] { return absent(); });
}

void ShmChannel::post(const CheckHeader& header, std::span<const std::byte> payload) {
  Slot& next = slot(rank_, round_ + 1);
  std::ranges::copy(payload, next.payload);
  next.header = header;
  publish();
}

std::optional<CheckHeader> ShmChannel::poll() {
  if (!all_published()) return std::nullopt;
  CheckHeader merged;
  for (int rank = 0; rank < size_; ++rank) merged.merge(slot(rank, round_).header);
  return merged;
}

std::vector<int> ShmChannel::absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (!has_published(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace lockstep::detail
