#pragma once

#include <initializer_list>

#include "comm/src/backends/backend.h"
#include "comm/src/backends/mpi/mpi_comm.h"
#include "comm/src/diagnostics/waiter.h"

namespace lockstep::detail {

/// Collectives by MPI, among at least two ranks. Calls are non-blocking and polled, so that they
/// keep the deadline, and go in chunks, since MPI counts are ints. Reductions use Lockstep's own
/// kernels, so that every type behaves as it does in shared memory.
class MpiBackend : public Backend {
 public:
  MpiBackend(SharedComm comm, Waiter& waiter) : comm_(std::move(comm)), waiter_(waiter) {}

  [[nodiscard]] std::string_view name() const override { return "MPI"; }

  void broadcast(const at::Tensor& data, int root) override;
  void all_reduce(const at::Tensor& data, Reduce op) override;
  void reduce(const at::Tensor& data, Reduce op, int root) override;
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override;
  void all_gather(const at::Tensor& parts, const at::Tensor& part) override;
  void gather(const at::Tensor& parts, const at::Tensor& part, int root) override;
  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) override;
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override;

 protected:
  /// One step of `all_reduce`, for a chunk in its accumulation type and any `op` but the mean.
  virtual void all_reduce_chunk(const at::Tensor& chunk, Reduce op);

 private:
  /// Runs `start(request)` to its end. `buffers` are the tensors that MPI reads or writes.
  template <class Start>
  void complete(const char* call, std::initializer_list<at::Tensor> buffers, Start start);
  /// Runs `start(offset, count, strided, request)` for each chunk of a part, where `strided` is
  /// the MPI type of that chunk within an array of parts.
  template <class Start>
  void move_parts(const char* call, std::size_t part_bytes,
                  std::initializer_list<at::Tensor> buffers, Start start);
  void store(const at::Tensor& result, const at::Tensor& accumulated, Reduce op) const;

  SharedComm comm_;
  Waiter& waiter_;
};

}  // namespace lockstep::detail
