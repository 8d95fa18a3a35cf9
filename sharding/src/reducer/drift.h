#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "sharding/src/tensors/checksum.h"

// Finds replicas that have come to differ, whatever the cause, by comparing their values.

namespace lockstep::detail {

/// Without FSDP2's shards, and other tensors that have no plain values.
std::vector<NamedTensor> comparable(std::vector<NamedTensor> tensors);

/// Collective. This rank's tensors whose bits are not rank 0's. Waits for the device.
std::vector<NamedTensor> find_drifted(CheckedGroup& group, CollectiveCall call,
                                      std::span<const NamedTensor> tensors);

/// "expected the values of rank 0, got others in the parameter 'w'."; empty for no tensors.
std::string describe_drift(const CheckedGroup& group, std::string_view kind,
                           std::span<const NamedTensor> drifted);

/// Collective. Gives rank 0's values to the parameters that differ from them by rounding only.
/// Returns the parameters that differ by more.
std::vector<NamedTensor> resync_if_close(CheckedGroup& group, const CollectiveCall& call,
                                         std::span<const NamedTensor> parameters);

/// Collective. Before rank 0's parameters are saved: throws on every rank for `drifted` parameters
/// that a `DriftCheck` covers, unless they differ by rounding only. Other parameters may be meant
/// to differ, and get a warning.
void resolve_drift_to_save(CheckedGroup& group, const CollectiveCall& call,
                           std::span<const NamedTensor> parameters,
                           std::span<const NamedTensor> drifted);

/// Collective. Before a loop that splits a data set: throws on every rank unless all have the same
/// `model`, which may be null, but for rounding. Waits for the device.
void require_one_model(CheckedGroup& group, CollectiveCall call, const ModuleView::Ptr& model);

/// Collective. Throws on every rank of `group` if the bits of parameters differ within it, or those
/// of buffers within `buffer_group`.
void require_same_values(const ModelView& replica, CheckedGroup& group, CheckedGroup& buffer_group,
                         CollectiveCall call);

/// Compares a slice of the replicas in each step. Its checksum is sent in the header of the step's
/// first check, or in a later step if the GPU has not finished it. Only a mismatch costs more.
class DriftCheck {
 public:
  /// Collective. The group and the replica must outlive it.
  DriftCheck(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
             bool includes_buffers);
  DriftCheck(const DriftCheck&) = delete;
  DriftCheck& operator=(const DriftCheck&) = delete;
  ~DriftCheck();

  /// Which of `parameters` some check expects to be the same throughout `group`.
  static std::vector<NamedTensor> guarded(std::span<const NamedTensor> parameters,
                                          const CheckedGroup& group);

  /// Before a step's first check. Returns false if the oldest checksum is not ready.
  bool add_checksum(CheckHeader& header);
  /// Collective, after that check. Throws if parameters differ, and warns once if buffers do.
  void apply(const CollectiveCall& call, const CheckHeader& outcome, bool all_were_ready);

 private:
  [[nodiscard]] std::vector<Bytes> slice(std::int64_t index) const;
  void compare_all(const CollectiveCall& call);

  CheckedGroup& group_;
  const ModelView& replica_;
  bool includes_buffers_;
  std::int64_t slices_;
  std::int64_t steps_a_slice_;
  std::int64_t step_ = 0;
  /// Whether this step's checksum has been started, in a try that failed.
  bool has_started_checksum_ = false;
  /// The ranks round differently, so checksums tell nothing, and values are compared instead.
  bool rounds_differently_ = false;
  std::deque<Checksum> pending_;
};

}  // namespace lockstep::detail
