#pragma once

#include <span>
#include <vector>

#include <c10/util/FunctionRef.h>

#include "comm/src/backends/backend.h"
#include "comm/src/backends/reduction.h"

namespace lockstep::detail {

using Memory = std::span<std::byte>;
/// One for each rank; empty where there is nothing to send or to receive.
using Parts = std::vector<Memory>;

inline Memory host_memory_of(const at::Tensor& tensor) {
  return tensor.defined() ? Memory(bytes_of(tensor), tensor.nbytes()) : Memory();
}

/// What goes to `rank`, of one part for each rank or of one for all.
inline Memory part_for(int rank, const Parts& sent) {
  return sent[sent.size() > 1 ? rank : 0];
}

/// Builds every collective among two or more ranks from one step, in which each rank streams bytes
/// to each other. Elements are reduced in rank order, so results do not depend on timing.
class ChunkedBackend : public Backend {
 public:
  ChunkedBackend(int rank, int size) : rank_(rank), size_(size) {}

  /// Collective. Fills `received[r]` with what rank r sends this rank. Either `sent` has a part for
  /// each rank, or on every rank it has one part that goes to all. `longest` is the size of the
  /// longest part of any rank. A sent part may overlap only its own place in `received`, exactly.
  virtual void move(const Parts& received, const Parts& sent, std::size_t longest);

  void broadcast(const at::Tensor& data, int root) final;
  void all_reduce(const at::Tensor& data, Reduce op) override;
  void reduce(const at::Tensor& data, Reduce op, int root) override;
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) final;
  void all_gather(const at::Tensor& parts, const at::Tensor& part) final;
  void gather(const at::Tensor& parts, const at::Tensor& part, int root) final;
  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) final;
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) final;

  /// `part` in the place of `rank`, and nothing in the others.
  [[nodiscard]] Parts only(int rank, Memory part) const;

 protected:
  /// Takes the chunk of each rank's part that starts at `offset` and has at most `count` bytes.
  using Receive = c10::function_ref<void(std::size_t offset, std::size_t count, const Sources&)>;

  /// Collective. `sent` and `longest` are as in `move`.
  virtual void stream(const Parts& sent, std::size_t longest, Receive receive) = 0;

  /// As much of this chunk as `part` has.
  static Memory chunk_of(Memory part, std::size_t offset, std::size_t count) {
    return offset < part.size() ? part.subspan(offset, std::min(count, part.size() - offset))
                                : Memory();
  }

  int rank_;
  int size_;

 private:
  [[nodiscard]] Parts split(const at::Tensor& whole) const;
  /// Only ranks that have a `result` reduce what they get.
  void combine(Memory result, const Parts& sent, const at::Tensor& like, Reduce op);
};

}  // namespace lockstep::detail
