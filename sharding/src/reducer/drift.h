#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "sharding/src/checksum.h"

// Finds replicas that have come to differ, whatever the cause, by comparing their values.

namespace lockstep::detail {

/// Collective. This rank's tensors whose bits are not rank 0's. Waits for the device.
std::vector<NamedTensor> find_drifted(Communicator& group, Signature call,
                                      std::span<const NamedTensor> tensors);

/// "expected the values of rank 0, got others in the parameter 'w'."; empty for no tensors.
std::string describe_drift(const Communicator& group, std::string_view kind,
                           std::span<const NamedTensor> drifted);

/// Collective. Takes rank 0's values where they differ by rounding only, and returns the others.
std::vector<NamedTensor> take_rounding(Communicator& group, Signature call,
                                       std::span<const NamedTensor> parameters);

/// Collective. Throws on every rank if any has `drifted` parameters, with one exception. Ranks that
/// differ in hardware or in threads may round differently: where that is all, they take rank 0's
/// `parameters`, and it returns true.
bool settle_drift(Communicator& group, Signature call, std::span<const NamedTensor> parameters,
                  std::span<const NamedTensor> drifted);

/// Collective. Before rank 0's parameters are saved: as `settle_drift` for those that a
/// `DriftCheck` covers. The others may be meant to differ, and get a warning.
void settle_drift_to_save(Communicator& group, const Signature& call,
                          std::span<const NamedTensor> parameters,
                          std::span<const NamedTensor> drifted);

/// Collective. Throws on every rank of `group` if the bits of parameters differ within it, or those
/// of buffers within `buffer_group`.
void require_same_values(const Replica& replica, Communicator& group, Communicator& buffer_group,
                         Signature call);

/// Compares a slice of the replicas in each step. Its checksum rides on the step's first ballot, in
/// a later step if a GPU has yet to deliver it. Only a mismatch costs more.
class DriftCheck {
 public:
  /// Collective. The group and the replica must outlive it.
  DriftCheck(Communicator& group, const Signature& call, const Replica& replica,
             bool includes_buffers);
  DriftCheck(const DriftCheck&) = delete;
  DriftCheck& operator=(const DriftCheck&) = delete;
  ~DriftCheck();

  /// Which of `parameters` some check expects to be the same throughout `group`.
  static std::vector<NamedTensor> guarded(std::span<const NamedTensor> parameters,
                                          const Communicator& group);

  /// Before a step's first check. Returns false if the oldest checksum is still on its way.
  bool vote(Ballot& ballot);
  /// Collective, after that check. Throws if parameters differ, and warns once if buffers do.
  void apply(const Signature& call, const Ballot& outcome, bool all_were_ready);

 private:
  [[nodiscard]] std::vector<Bytes> slice(std::int64_t index) const;
  void compare_all(const Signature& call);

  Communicator& group_;
  const Replica& replica_;
  bool includes_buffers_;
  std::int64_t slices_;
  std::int64_t steps_a_slice_;
  std::int64_t step_ = 0;
  /// Whether this step's checksum has been started, in a try that failed.
  bool has_voted_ = false;
  /// The ranks round differently, so checksums tell nothing, and values are compared instead.
  bool rounds_differently_ = false;
  std::deque<Checksum> pending_;
};

}  // namespace lockstep::detail
