#pragma once

#include "sharding/src/loss/loss_part.h"

namespace lockstep::detail {

/// Adds up the parts of a loss to the value that one process gets of the whole batch.
class LossTally {
 public:
  struct Result {
    /// NaN if nothing was counted.
    at::Tensor loss;
    /// Whether the terms were read. Otherwise the parts were weighed by their default counts.
    bool is_read;
  };

  /// Does not keep the part's graph.
  void add(const LossPart& part);
  /// Collective. Does not wait for the device.
  [[nodiscard]] Result compute(CheckedGroup& group, const CollectiveCall& call,
                               at::Device device) const;

 private:
  LossForm form_;
  /// Each has two rows: the sums of weighted values, and the sums of counts.
  at::Tensor whole_;
  at::Tensor terms_;
  at::Tensor rest_;
};

}  // namespace lockstep::detail
