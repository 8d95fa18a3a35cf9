#pragma once

#include "sharding/src/reducer/buckets.h"

namespace lockstep::detail {

/// Note [When a bucket may leave]
///
/// All ranks must send their buckets in one order, and at the same places among their other calls.
/// The buckets are therefore the step's deferred work: see Note [Deferred work]. A *layer call* is
/// an expected call that backward makes, for synchronised batch norm or a differentiable
/// collective. A *regular* bucket is one that every rank's final pass is expected to fill.
///
/// 1. No bucket leaves before the rank's final pass of the step, or while the step's weight is 0.
/// 2. If a step accumulates float16 gradients, all buckets wait for its end. The sums can be scaled
///    to the step's total weight only then, and could overflow otherwise.
/// 3. While any rank expects a layer call, regular buckets leave only right after such a call, as
///    far as they are full on every rank. If the layers of several groups make calls, no one call
///    involves all ranks, and the buckets wait for the end of backward.
/// 4. Otherwise the schedule is *eager*: each regular bucket leaves as soon as it is full. A rank
///    that has fallen behind sends incomplete buckets when it has to catch up.
/// 5. `Reducer::finish_sums` sends the remaining buckets, once the ranks know which were used.
class BucketSchedule final : public DeferredWork {
 public:
  /// What the ranks have agreed on in the step's latest check.
  struct Outlook {
    bool has_weight;
    bool expects_layer_calls;
  };

  /// The arguments must outlive the schedule.
  BucketSchedule(CheckedGroup& group, Buckets& buckets) : group_(group), buckets_(buckets) {}
  BucketSchedule(const BucketSchedule&) = delete;
  BucketSchedule& operator=(const BucketSchedule&) = delete;
  ~BucketSchedule() override {
    if (&group_.deferred() == this) group_.defer(nullptr);
  }

  void begin_step(bool accumulates_half) {
    waits_for_total_ = accumulates_half;
    is_eager_ = false;
  }
  /// Whether rule 2 applies to this step.
  [[nodiscard]] bool waits_for_total() const { return waits_for_total_; }

  /// Every pass defers the buckets, since another rank may already be in its last pass.
  void begin_pass(Outlook outlook, bool is_last);
  void on_slot_complete() {
    if (is_eager_) send(0);
  }
  /// Collective, after this rank's passes. Joins the other ranks' remaining layer calls, and sends
  /// the regular buckets.
  void end_passes(Outlook outlook, CollectiveCall& call);

  [[nodiscard]] int count_started() const override {
    return is_eager_ ? buckets_.count_launched() : 0;
  }
  void catch_up(int count) override { send(count); }
  void before_expected_call(CheckHeader& header) const override;
  void after_expected_call(const CheckHeader& outcome) override;

 private:
  /// Rules 1 and 2.
  [[nodiscard]] bool may_send_buckets(Outlook outlook) const {
    return outlook.has_weight && !waits_for_total_;
  }
  /// Sends the first `count` regular buckets, and if the schedule is eager, all that are full.
  void send(int count);

  CheckedGroup& group_;
  Buckets& buckets_;
  bool waits_for_total_ = false;
  bool follows_layer_calls_ = false;
  bool is_eager_ = false;
  bool has_ended_passes_ = false;
};

}  // namespace lockstep::detail
