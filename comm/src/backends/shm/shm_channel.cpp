#include "comm/src/backends/shm/shm_channel.h"

#include <algorithm>

namespace lockstep::detail {

std::shared_ptr<Window> Window::create(const MpiComm& machine, Watch& watch) {
  auto memory = SharedMemory::create(machine, 2 * sizeof(Slot));
  if (!memory) return nullptr;
  return std::make_shared<Window>(std::move(memory), machine.rank(), machine.size(), watch);
}

void Window::publish() {
  ++round_;
  awaited_ = 0;
  slot(rank_, round_).round.store(round_, std::memory_order_release);
}

bool Window::all_published() {
  while (awaited_ < size_ && has_published(awaited_)) ++awaited_;
  return awaited_ == size_;
}

void Window::exchange() {
  publish();
  watch_.wait(Watch::For::data, [this] { return all_published(); }, [this] { return absent(); });
}

void Window::post(const Ballot& ballot, std::span<const std::byte> payload) {
  Slot& next = slot(rank_, round_ + 1);
  std::ranges::copy(payload, next.payload);
  next.ballot = ballot;
  publish();
}

std::optional<Ballot> Window::poll() {
  if (!all_published()) return std::nullopt;
  Ballot merged;
  for (int rank = 0; rank < size_; ++rank) merged.merge(slot(rank, round_).ballot);
  return merged;
}

std::vector<int> Window::absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (!has_published(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace lockstep::detail
