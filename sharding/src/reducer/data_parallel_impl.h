#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "sharding/src/reducer/drift.h"
#include "sharding/src/reducer/loss_scaler.h"
#include "sharding/src/reducer/share_buffers.h"
#include "sharding/src/reducer/step_weights.h"

namespace lockstep::detail {

/// The protocol of a training step: what ranks tell each other, and when.
///
/// The ranks make a check before their first backward pass, to add up its weights, and another when
/// all have finished. They also make one before each later pass in a step without weights, while no
/// pass has had weight, or while their layers exchange gradient. A rank that waits for a check
/// joins the others' layers.
class DataParallelImpl {
 public:
  /// Collective.
  DataParallelImpl(GroupImpl& group, ModelView replica, const DataParallelOptions& options,
                   CallSite site);
  DataParallelImpl(const DataParallelImpl&) = delete;
  DataParallelImpl& operator=(const DataParallelImpl&) = delete;
  ~DataParallelImpl();

  /// Collective. The result is that of the step, if the pass ends it.
  StepResult run(PassRequest request, const CallSite& site);

  [[nodiscard]] GroupImpl& group() const { return *group_; }
  [[nodiscard]] ModelView& replica() { return replica_; }
  [[nodiscard]] const std::vector<UnusedParameter>& unused() const { return unused_; }
  [[nodiscard]] LossScaler& scaler() { return scaler_; }
  [[nodiscard]] CarriedGradients& carried() { return carried_; }
  [[nodiscard]] const CarriedGradients& carried() const { return carried_; }
  [[nodiscard]] std::int64_t steps_ended() const { return steps_ended_; }
  [[nodiscard]] ShardedParams& sharded_params() { return sharded_; }
  /// Why the parameters' gradients are not those of a finished step; empty if they may be.
  [[nodiscard]] std::string problem_with_gradients() const;
  /// As `Buckets::coalesce`.
  [[nodiscard]] std::vector<at::Tensor> coalesce(const std::vector<at::Tensor>& gradients) const;

 private:
  struct Step {
    StepWeights weights{};
    /// Some rank has several passes.
    bool accumulates = false;
    /// The buckets wait for Σ weight, since sums in another unit could overflow half precision.
    bool holds_buckets = false;
    /// As of the latest check: some rank has another pass to come.
    bool more_passes = false;
    /// As of the latest check: some rank's layers may communicate in this step yet.
    bool layers_ahead = false;
    /// Set if some ranks have a pass, and others none.
    std::optional<IdleRanks> idle_ranks{};

    [[nodiscard]] bool checks_again() const {
      return more_passes && (weights.does_without() || !weights.any() || layers_ahead);
    }
    [[nodiscard]] bool may_launch() const { return weights.any() && !holds_buckets; }
  };

  void check_request(const PassRequest& request, CollectiveCall& call);
  /// Leaves the weight a tensor only if the step may be able to do without its value.
  void take_weight(PassRequest& request, CollectiveCall& call);
  void read_loss(PassRequest& request, CollectiveCall& call);
  void rebuild(const CollectiveCall& call);
  void open(CollectiveCall call, PassRequest& request);
  void run_pass(const PassRequest& request, CollectiveCall& call);
  void offer_buckets(bool is_last, bool is_finished);
  /// Collective. The ranks' merged usage, or the error of any rank's pass.
  std::vector<Usage> check_at_end(CollectiveCall& call);
  StepResult close(CollectiveCall call);
  void end_step();

  std::shared_ptr<GroupImpl> group_;
  ModelView replica_;
  DataParallelOptions options_;
  int serial_;
  ShardedParams sharded_;
  CarriedGradients carried_;
  /// Unset if it is turned off, and for a group of one.
  std::optional<DriftCheck> drift_;
  /// Null after an error that may have left the ranks' buckets out of step.
  std::unique_ptr<Reducer> reducer_;
  LossScaler scaler_;
  std::optional<Step> step_;
  /// Those that earlier steps took on a GPU, and that have yet to be checked.
  std::deque<Readback> unchecked_weights_;
  /// See `verify_terms`.
  std::unordered_set<std::uint64_t> verified_losses_;
  std::int64_t steps_ended_ = 0;
  bool has_begun_ = false;
  bool has_warned_of_scale_ = false;
  std::vector<UnusedParameter> unused_;
  UnusedHint hint_;
};

/// Converts between the public handle and its state.
struct DataParallelAccess {
  static DataParallel wrap(std::shared_ptr<DataParallelImpl> impl) {
    return DataParallel(std::move(impl));
  }
  static const std::shared_ptr<DataParallelImpl>& impl(const DataParallel& parallel) {
    return parallel.impl_;
  }
};

}  // namespace lockstep::detail
