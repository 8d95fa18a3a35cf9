#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "comm/src/util/check_header.h"

namespace lockstep::detail {

/// Keeps gradient buckets and the collectives of layers in one order on every rank, as NCCL needs.
///
/// Ranks that use different parameters fill their buckets at different moments. So while layers may
/// still communicate, buckets leave only right after a layer's collective in backward: its check
/// carries each rank's count of full buckets, and all ranks start the smallest count.
///
/// Otherwise they leave as they fill. If a user's collective then comes within backward, the ranks
/// first catch up with the one that has sent the most.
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

  /// The buckets of the step that is open on this rank.
  struct Overlap {
    /// How many have left; 0 while they leave by vote.
    std::function<int()> count_sent;
    /// Starts that many, full or not.
    std::function<void(int count)> catch_up;
  };

  /// Held by a layer's graph node until it has run, or can no longer.
  [[nodiscard]] std::shared_ptr<void> expect_layer() const { return pending_; }
  /// For a layer that ran without a graph: it may be recomputed at any point of backward.
  void expect_recomputation() { may_recompute_ = true; }
  [[nodiscard]] bool layers_pending() const { return pending_.use_count() > 1 || may_recompute_; }

  void offer(Buckets buckets) { buckets_ = std::move(buckets); }
  void overlap(Overlap overlap) { overlap_ = std::move(overlap); }
  void end_step() {
    buckets_ = {};
    overlap_ = {};
    may_recompute_ = false;
  }

  /// For a layer's collective in backward: its ballot before, and the merged ballot after.
  void vote(CheckHeader& header) const {
    const bool offered = buckets_.release != nullptr;
    header.least = offered ? buckets_.count_full() : 0;
    header.total = offered && (buckets_.finished || !layers_pending()) ? 0 : 1;
  }
  void apply(const CheckHeader& outcome) const {
    if (buckets_.release) buckets_.release(outcome.least, outcome.total == 0);
  }

  [[nodiscard]] int count_sent() const { return overlap_.count_sent ? overlap_.count_sent() : 0; }
  void catch_up(int count) const {
    if (overlap_.catch_up) overlap_.catch_up(count);
  }

 private:
  std::shared_ptr<void> pending_ = std::make_shared<char>();
  std::atomic<bool> may_recompute_ = false;
  Buckets buckets_;
  Overlap overlap_;
};

}  // namespace lockstep::detail
