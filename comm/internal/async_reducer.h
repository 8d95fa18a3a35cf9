#pragma once

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "comm/internal/group.h"

namespace lockstep::detail {

class DeviceBackend;
struct DeviceLink;
class GroupImpl;
class Work;

/// Background sums among a group's ranks, beside the group's own calls. Starting one never waits
/// for another rank or for the device, so the ranks must start the same slices in the same order.
class AsyncReducer {
 public:
  /// Collective. `device` is where this rank's tensors are, and messages call the sums `operation`.
  /// The group must outlive the reducer.
  AsyncReducer(CheckedGroup& ranks, const CollectiveCall& call, at::Device device,
               std::string_view operation);

  AsyncReducer(const AsyncReducer&) = delete;
  AsyncReducer& operator=(const AsyncReducer&) = delete;
  ~AsyncReducer();

  /// Whether the sums are work for the very cores that compute, so that overlap gains nothing.
  [[nodiscard]] bool shares_cores() const { return shares_cores_; }

  /// Collective. Zeroed memory whose slices `start_sum` takes; shared among the ranks, if possible.
  at::Tensor allocate(std::int64_t numel, at::ScalarType dtype);

  /// Starts to sum `slice` in place. If that fails, this rank is out of step with the others, so it
  /// throws a `CommunicationError`.
  void start_sum(const at::Tensor& slice);

  /// Whether it sends less to give each rank only its own part of a sum.
  [[nodiscard]] bool can_scatter() const { return link_ != nullptr; }
  /// If `can_scatter`: as `start_sum`, for slices of one equal part for each rank. The other ranks'
  /// parts are left unspecified.
  void start_sum_of_parts(const std::vector<at::Tensor>& slices);

  /// Makes every sum visible. On a device link this orders the stream, and does not block.
  void finish();

 private:
  void add(const std::function<Work()>& start_sum);
  /// Has the link's back end for the size of `slices` run `sum`.
  Work launch(const std::vector<at::Tensor>& slices,
              const std::function<void(DeviceBackend&)>& sum);

  GroupImpl& group_;
  CollectiveCall call_;
  at::Device device_;
  bool all_on_host_ = false;
  bool shares_cores_ = false;
  /// Either the GPU link or a duplicate of the group carries the sums.
  const DeviceLink* link_ = nullptr;
  std::shared_ptr<CheckedGroup> host_group_;
  std::vector<Work> started_;
};

}  // namespace lockstep::detail
