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

/// Note [A training step]
///
/// A *pass* is one run of backward, from one loss. A *step* is each rank's passes up to its call of
/// `backward` or `idle`, and ranks may differ in their number of passes. A pass's *weight* is the
/// number of samples or tokens that its loss is a mean over.
///
/// The ranks make one check before their first passes, in which they add up the weights, and one
/// after their last passes, in which they merge each parameter's `GradStatus`. They also make a
/// check before each later pass if the step has no weights, if no pass has had weight yet, or if
/// layers exchange gradients between the ranks. A rank that waits for a check joins the calls of
/// the other ranks' layers: see Note [Idle ranks].
class DataParallelImpl {
 public:
  /// Collective.
  DataParallelImpl(CheckedGroup& group, ModelView replica, const DataParallelOptions& options,
                   CallSite site);
  DataParallelImpl(const DataParallelImpl&) = delete;
  DataParallelImpl& operator=(const DataParallelImpl&) = delete;
  ~DataParallelImpl();

  /// Collective. Runs one pass. The result describes the step if the pass was the last.
  StepResult run(PassRequest request, const CallSite& site);

  [[nodiscard]] CheckedGroup& group() const { return *group_; }
  [[nodiscard]] ModelView& replica() { return replica_; }
  [[nodiscard]] const std::vector<UnusedParameter>& unused() const { return unused_; }
  [[nodiscard]] LossScaler& scaler() { return scaler_; }
  [[nodiscard]] CarriedGradients& carried() { return carried_; }
  [[nodiscard]] std::int64_t steps_ended() const { return steps_ended_; }
  [[nodiscard]] ShardedParams& sharded_params() { return sharded_; }
  /// These two are for gradients that another library sums, as FSDP2 does. See Note [Weights].
  [[nodiscard]] const PassScale* pass_scale() const {
    return reducer_ ? reducer_->pass_scale() : nullptr;
  }
  /// What the last step's sums were multiplied by; 0 if none of its passes had weight.
  [[nodiscard]] double final_factor() const { return final_factor_; }
  /// Why the parameters' gradients are not those of a finished step; empty if they may be.
  [[nodiscard]] std::string problem_with_gradients() const;
  /// As `Buckets::coalesce`.
  [[nodiscard]] std::vector<at::Tensor> coalesce(const std::vector<at::Tensor>& gradients) const;

 private:
  struct Step {
    StepWeights weights{};
    /// Some rank has several passes.
    bool accumulates = false;
    /// As of the latest check: some rank has another pass to come.
    bool more_passes = false;
    /// As of the latest check: some rank's layers may communicate in this step yet.
    bool expects_layer_calls = false;
    /// Set if some ranks have a pass, and others none.
    std::optional<IdleRanks> idle_ranks{};

    [[nodiscard]] bool checks_again() const {
      return more_passes && (weights.uses_term_shares() || !weights.any() || expects_layer_calls);
    }
    [[nodiscard]] BucketSchedule::Outlook outlook() const {
      return {weights.any(), expects_layer_calls};
    }
  };

  void check_request(const PassRequest& request, CollectiveCall& call);
  /// Reads the weight to the host, unless this step can keep the weight on the GPU.
  void take_weight(PassRequest& request, CollectiveCall& call);
  void read_loss(PassRequest& request, CollectiveCall& call);
  void rebuild(const CollectiveCall& call);
  void check_before_pass(CollectiveCall call, PassRequest& request);
  void run_pass(const PassRequest& request, CollectiveCall& call);
  /// Collective. Returns the ranks' merged statuses, or throws the error of any rank's pass.
  std::vector<GradStatus> check_at_end(CollectiveCall& call);
  StepResult finish_step(CollectiveCall call);
  void end_step();

  std::shared_ptr<CheckedGroup> group_;
  ModelView replica_;
  DataParallelOptions options_;
  int serial_;
  ShardedParams sharded_;
  CarriedGradients carried_;
  /// Unset without `check_replicas`, and in a group of one.
  std::optional<DriftCheck> drift_;
  /// Null after an error that may have left the ranks' buckets out of step.
  std::unique_ptr<Reducer> reducer_;
  LossScaler scaler_;
  std::optional<Step> step_;
  /// Weights that earlier steps kept on the GPU. Each is validated once it reaches the host.
  std::deque<Readback> unchecked_weights_;
  /// See `verify_terms`.
  std::unordered_set<std::uint64_t> verified_losses_;
  std::int64_t steps_ended_ = 0;
  double final_factor_ = 0;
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
