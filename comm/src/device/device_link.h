#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "comm/src/collectives.h"
#include "comm/src/device/link_set.h"
#include "comm/src/transport/transport.h"

namespace c10d {
class Backend;
class Work;
}  // namespace c10d

namespace lockstep::detail {

/// Collectives on device tensors through a c10d back end, which on CUDA is NCCL. Calls enqueue
/// work and order the current stream behind it; none waits for the device.
class DeviceLink final : public Transport, public std::enable_shared_from_this<DeviceLink> {
 public:
  /// `links` must outlive the link.
  DeviceLink(c10::intrusive_ptr<c10d::Backend> backend, int world_rank, LinkSet& links);
  ~DeviceLink() override;

  /// The few reductions that no encoding fits to NCCL take the host's route instead.
  static bool can_reduce(at::ScalarType dtype, Reduce op);

  [[nodiscard]] std::string_view name() const override { return "NCCL"; }

  void broadcast(const at::Tensor& data, int root) override;
  void all_reduce(const at::Tensor& data, Reduce op) override;
  void reduce(const at::Tensor& data, Reduce op, int root) override;
  void reduce_scatter(const at::Tensor& part, const at::Tensor& parts, Reduce op) override;
  void all_gather(const at::Tensor& parts, const at::Tensor& part) override;
  void gather(const at::Tensor& parts, const at::Tensor& part, int root) override;
  void scatter(const at::Tensor& part, const at::Tensor& parts, int root) override;
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override;

  /// An `all_reduce` on the link's own stream. `finish` runs in the first wait.
  Completion start_all_reduce(const at::Tensor& data, Reduce op, std::function<void()> finish);
  /// As a sum by `start_all_reduce`, but half and bfloat16 travel and add up as they are.
  Completion start_sum(const at::Tensor& data);
  /// As `start_sum`, but of `data`'s equal parts only this rank's gets the sum.
  Completion start_sum_of_parts(const at::Tensor& data);

  /// What has gone wrong, with the remedy; empty if nothing has. Does not wait.
  [[nodiscard]] std::string failure() const;
  void close(bool together);
  /// For work that other ranks may never match: cancels it, since it would pair with their next
  /// calls, and makes `reason` the link's failure.
  void abandon(std::string reason);

 private:
  using Work = c10::intrusive_ptr<c10d::Work>;

  /// Runs `use`, which touches the back end, and turns its errors into this link's failure.
  void guarded(const std::function<void()>& use);
  void run(const std::function<Work()>& enqueue);
  Completion start(const at::Tensor& wire, Reduce op, std::function<void()> finish);
  Completion start(const std::function<Work()>& enqueue, std::function<void()> finish);

  c10::intrusive_ptr<c10d::Backend> backend_;
  int rank_;
  int size_;
  int world_rank_;
  LinkSet& links_;
  mutable std::mutex mutex_;
  std::string failure_;
};

}  // namespace lockstep::detail
