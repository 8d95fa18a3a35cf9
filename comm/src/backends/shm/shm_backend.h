#pragma once

#include <map>
#include <memory>
#include <optional>

#include "comm/src/backends/chunked_backend.h"
#include "comm/src/backends/shm/direct_reads.h"

namespace lockstep::detail {

/// Collectives among the ranks of one machine, in chunks through their shared memory. Each element
/// is reduced by one rank only.
class ShmBackend final : public ChunkedBackend {
 public:
  ShmBackend(std::shared_ptr<ShmChannel> channel, const Bootstrap& machine)
      : ChunkedBackend(machine.rank(), machine.size()),
        channel_(std::move(channel)),
        machine_(machine),
        direct_reads_(*channel_, rank_) {}

  [[nodiscard]] std::string_view name() const override { return "shared window"; }

  void move(const Parts& received, const Parts& sent, std::size_t longest) override {
    direct_reads_.move(received, sent, longest,
                       [&] { ChunkedBackend::move(received, sent, longest); });
  }
  void all_reduce(const at::Tensor& data, Reduce op) override;
  void reduce(const at::Tensor& data, Reduce op, int root) override;
  at::Tensor allocate_shared(std::int64_t numel, at::ScalarType dtype) override;

 private:
  /// For every rank, or for `root` alone.
  void reduce_in_chunks(const at::Tensor& data, Reduce op, std::optional<int> root);
  /// Collective. The allocation that `data` is in, if every rank's is at the same place in it.
  std::shared_ptr<SharedMemory> common_allocation(const at::Tensor& data);
  /// After an exchange, which shows that all ranks' data is ready.
  void reduce_in_place(const SharedMemory& memory, const at::Tensor& data, Reduce op);
  void stream(const Parts& sent, std::size_t longest, Receive receive) override;

  std::shared_ptr<ShmChannel> channel_;
  Bootstrap machine_;
  DirectReads direct_reads_;
  /// By their number from 1, which is the same on all ranks.
  std::map<std::int64_t, std::weak_ptr<SharedMemory>> allocations_;
  std::int64_t allocations_made_ = 0;
};

}  // namespace lockstep::detail
