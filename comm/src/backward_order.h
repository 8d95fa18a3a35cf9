#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "comm/src/ballot.h"

namespace lockstep::detail {

/// Keeps gradient buckets and the collectives of layers in one order on every rank, as NCCL needs.
///
/// Ranks that use different parameters fill their buckets at different moments. So while layers may
/// still communicate, buckets leave only right after a layer's collective in backward: its check
/// carries each rank's count of full buckets, and all ranks start the smallest count.
class BackwardOrder {
 public:
  /// The buckets of the step that is ending on this rank.
  struct Buckets {
    /// How many could leave now.
    std::function<int()> count_full;
    /// Starts that many; if `clear`, the rest may follow as they fill.
    std::function<void(int count, bool clear)> release;
    /// Whether this rank's own backward pass is over.
    bool finished = false;
  };

  /// Held by a layer's graph node until it has run, or can no longer.
  [[nodiscard]] std::shared_ptr<void> expect_layer() const { return pending_; }
  /// For a layer that ran without a graph: it may be recomputed at any point of backward.
  void expect_recomputation() { may_recompute_ = true; }
  [[nodiscard]] bool layers_pending() const { return pending_.use_count() > 1 || may_recompute_; }

  void offer(Buckets buckets) { buckets_ = std::move(buckets); }
  void end_step() {
    buckets_ = {};
    may_recompute_ = false;
  }

  /// For a layer's collective in backward: its ballot before, and the merged ballot after.
  void vote(Ballot& ballot) const {
    const bool offered = buckets_.release != nullptr;
    ballot.least = offered ? buckets_.count_full() : 0;
    ballot.total = offered && (buckets_.finished || !layers_pending()) ? 0 : 1;
  }
  void apply(const Ballot& outcome) const {
    if (buckets_.release) buckets_.release(outcome.least, outcome.total == 0);
  }

 private:
  std::shared_ptr<void> pending_ = std::make_shared<char>();
  std::atomic<bool> may_recompute_ = false;
  Buckets buckets_;
};

}  // namespace lockstep::detail
