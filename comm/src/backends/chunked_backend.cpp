#include "comm/src/backends/chunked_backend.h"

#include <algorithm>

namespace lockstep::detail {

Parts ChunkedBackend::only(int rank, Memory part) const {
  Parts parts(size_);
  parts[rank] = part;
  return parts;
}

Parts ChunkedBackend::split(const at::Tensor& whole) const {
  const Memory all = host_memory_of(whole);
  const std::size_t each = all.size() / size_;
  Parts parts(size_);
  for (int rank = 0; rank < size_; ++rank) parts[rank] = all.subspan(rank * each, each);
  return parts;
}

void ChunkedBackend::move(const Parts& received, const Parts& sent, std::size_t longest) {
  stream(sent, longest, [&](std::size_t offset, std::size_t count, const Sources& from) {
    for (int rank = 0; rank < size_; ++rank) {
      const Memory place = chunk_of(received[rank], offset, count);
      if (place.data() != from[rank]) std::copy_n(from[rank], place.size(), place.data());
    }
  });
}

void ChunkedBackend::combine(Memory result, const Parts& sent, const at::Tensor& like, Reduce op) {
  stream(sent, like.nbytes(), [&](std::size_t offset, std::size_t count, const Sources& from) {
    if (!result.empty()) reduce_buffers({&result[offset]}, from, count, like.scalar_type(), op);
  });
}

void ChunkedBackend::broadcast(const at::Tensor& data, int root) {
  const Memory memory = host_memory_of(data);
  if (rank_ == root) return move(Parts(size_), {memory}, memory.size());
  move(only(root, memory), {Memory()}, memory.size());
}

void ChunkedBackend::all_reduce(const at::Tensor& data, Reduce op) {
  combine(host_memory_of(data), {host_memory_of(data)}, data, op);
}

void ChunkedBackend::reduce(const at::Tensor& data, Reduce op, int root) {
  const Memory memory = host_memory_of(data);
  combine(rank_ == root ? memory : Memory(), only(root, memory), data, op);
}

void ChunkedBackend::reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) {
  combine(host_memory_of(part), split(parts), part, op);
}

void ChunkedBackend::all_gather(const at::Tensor& parts, const at::Tensor& part) {
  move(split(parts), {host_memory_of(part)}, part.nbytes());
}

void ChunkedBackend::gather(const at::Tensor& parts, const at::Tensor& part, int root) {
  move(split(parts), only(root, host_memory_of(part)), part.nbytes());
}

void ChunkedBackend::scatter(const at::Tensor& part, const at::Tensor& parts, int root) {
  move(only(root, host_memory_of(part)), split(parts), part.nbytes());
}

void ChunkedBackend::all_to_all(const at::Tensor& received, const at::Tensor& sent) {
  move(split(received), split(sent), sent.nbytes() / size_);
}

}  // namespace lockstep::detail
