#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "python/src/c10d/scheduler.h"

namespace lockstep::python {

/// The back end of `init_process_group("lockstep")`, for one group. Where PyTorch has renamed a
/// method, the new name calls the old one.
class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;

  Backend(int rank, int size, std::unique_ptr<Scheduler> scheduler,
          std::chrono::milliseconds timeout);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() override;

  [[nodiscard]] const Scheduler& scheduler() const { return *scheduler_; }

  // NOLINTNEXTLINE(readability-const-return-type): c10d has fixed it.
  const std::string getBackendName() const override { return "lockstep"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }
  void shutdown() override { close(/*finishes=*/true); }
  void abort() override { close(/*finishes=*/false); }
  /// See `Scheduler::close`.
  void close(bool finishes);

  bool supportsSplitting() const override { return true; }
  /// Only the new group's ranks take part.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waits_for_all) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  // NOLINTNEXTLINE(modernize-use-override): older releases have none to override.
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options);
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_rows,
                        std::vector<std::int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;

  WorkPtr send(Tensors& tensors, int to, int tag) override;
  WorkPtr recv(Tensors& tensors, int from, int tag) override { return receive(tensors, from, tag); }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override { return receive(tensors, {}, tag); }

  /// Calls start as they come, since sends need no grouping here. The end only joins them.
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

 private:
  template <class CallOptions>
  WorkPtr start(Operation::Kind kind, const CallOptions& options, Tensors inputs, Tensors outputs,
                std::function<void(const Collectives&)> calls);
  WorkPtr receive(const Tensors& tensors, std::optional<int> from, int tag);
  WorkPtr transfer(Operation::Kind kind, const Tensors& tensors,
                   const std::function<void(Messages&, const OperationPtr&, CallSite)>& post);
  WorkPtr note(OperationPtr operation);

  std::unique_ptr<Scheduler> scheduler_;
  detail::OwnerProcess process_;
  c10::intrusive_ptr<Options> options_;
  std::atomic<std::uint64_t> calls_ = 0;
  /// With its group's name.
  std::pair<std::string, c10::weak_intrusive_ptr<c10d::Backend>> last_split_{
      "", c10::intrusive_ptr<c10d::Backend>()};
  std::mutex coalesced_mutex_;
  std::optional<std::vector<OperationPtr>> coalesced_;
};

}  // namespace lockstep::python
