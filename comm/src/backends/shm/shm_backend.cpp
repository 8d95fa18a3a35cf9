#include "comm/src/backends/shm/shm_backend.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <ATen/ops/from_blob.h>

namespace lockstep::detail {
namespace {

/// Slices start on cache lines, so no two ranks write to one. Every element size divides it.
constexpr std::size_t kCacheLine = 64;

struct Slice {
  std::size_t offset;
  std::size_t bytes;
};

/// The part of `bytes` that `rank` reduces.
Slice slice_of(std::size_t bytes, int rank, int size) {
  const std::size_t each = ((bytes - 1) / (kCacheLine * size) + 1) * kCacheLine;
  const std::size_t offset = std::min(each * rank, bytes);
  return {offset, std::min(each, bytes - offset)};
}

template <class Visit>
void for_each_chunk(std::size_t bytes, std::size_t chunk_bytes, Visit visit) {
  for (std::size_t offset = 0; offset < bytes; offset += chunk_bytes) {
    visit(offset, std::min(chunk_bytes, bytes - offset));
  }
}

}  // namespace

void ShmBackend::all_reduce(const at::Tensor& data, Reduce op) {
  if (const auto memory = common_allocation(data)) return reduce_in_place(*memory, data, op);
  reduce_in_chunks(data, op, std::nullopt);
}

std::shared_ptr<SharedMemory> ShmBackend::common_allocation(const at::Tensor& data) {
  if (allocations_made_ == 0) return nullptr;
  std::shared_ptr<SharedMemory> found;
  std::array<std::int64_t, 2> place{};
  for (const auto& [number, allocation] : allocations_) {
    const auto memory = allocation.lock();
    if (!memory || !memory->share_holds(rank_, bytes_of(data))) continue;
    found = memory;
    place = {number, bytes_of(data) - memory->share(rank_)};
  }
  std::memcpy(channel_->outbox(), place.data(), sizeof(place));
  channel_->exchange();
  for (int rank = 0; rank < size_; ++rank) {
    if (std::memcmp(channel_->inbox(rank), place.data(), sizeof(place)) != 0) return nullptr;
  }
  return found;
}

void ShmBackend::reduce(const at::Tensor& data, Reduce op, int root) {
  reduce_in_chunks(data, op, root);
}

void ShmBackend::reduce_in_chunks(const at::Tensor& data, Reduce op, std::optional<int> root) {
  Sources sources;
  Targets targets;
  for_each_chunk(
      data.nbytes(), ShmChannel::kOutboxBytes, [&](std::size_t offset, std::size_t count) {
        std::byte* const chunk = bytes_of(data) + offset;
        std::byte* const box = channel_->outbox();
        const Slice own = slice_of(count, rank_, size_);
        const auto copy_other_slices = [&](std::byte* to, const std::byte* from) {
          const std::size_t own_end = own.offset + own.bytes;
          std::memcpy(to, from, own.offset);
          std::memcpy(to + own_end, from + own_end, count - own_end);
        };

        copy_other_slices(box, chunk);
        channel_->exchange();

        // Results go back where the operands came from. Those cache lines are on this core already,
        // which makes it twice as fast as handing them out through another outbox.
        sources.clear();
        targets.clear();
        for (int rank = 0; rank < size_; ++rank) {
          std::byte* const slice = (rank == rank_ ? chunk : channel_->inbox(rank)) + own.offset;
          sources.push_back(slice);
          if (root.value_or(rank) == rank) targets.push_back(slice);
        }
        reduce_buffers(targets, sources, own.bytes, data.scalar_type(), op);
        channel_->exchange();

        if (root.value_or(rank_) == rank_) copy_other_slices(chunk, box);
      });
}

void ShmBackend::reduce_in_place(const SharedMemory& memory, const at::Tensor& data, Reduce op) {
  const Slice own = slice_of(data.nbytes(), rank_, size_);
  const std::size_t offset = bytes_of(data) - memory.share(rank_) + own.offset;
  Targets copies(size_);
  for (int rank = 0; rank < size_; ++rank) copies[rank] = memory.share(rank) + offset;
  reduce_buffers(copies, Sources(copies.begin(), copies.end()), own.bytes, data.scalar_type(), op);
  channel_->exchange();
}

void ShmBackend::stream(const Parts& sent, std::size_t longest, Receive receive) {
  const int count = static_cast<int>(sent.size());
  const std::size_t pitch = ShmChannel::kOutboxBytes / (kCacheLine * count) * kCacheLine;
  for_each_chunk(longest, pitch, [&](std::size_t offset, std::size_t bytes) {
    for (int to = 0; to < count; ++to) {
      if (to != rank_ || count == 1)
        std::ranges::copy(chunk_of(sent[to], offset, bytes), channel_->outbox() + to * pitch);
    }
    channel_->exchange();
    Sources sources;
    for (int from = 0; from < size_; ++from)
      sources.push_back(channel_->inbox(from) + (count > 1 ? rank_ * pitch : 0));
    sources[rank_] = chunk_of(part_for(rank_, sent), offset, bytes).data();
    receive(offset, bytes, sources);
  });
}

at::Tensor ShmBackend::allocate_shared(std::int64_t numel, at::ScalarType dtype) {
  const auto memory = SharedMemory::create(machine_, numel * c10::elementSize(dtype));
  if (!memory) return {};
  std::erase_if(allocations_, [](const auto& allocation) { return allocation.second.expired(); });
  allocations_[++allocations_made_] = memory;
  // The deleter owns the mapping, since gradients outlive their group.
  return at::from_blob(memory->share(rank_), {numel}, [memory](void*) {}, at::dtype(dtype));
}

}  // namespace lockstep::detail
