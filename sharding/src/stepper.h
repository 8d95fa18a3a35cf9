#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "sharding/src/gradients.h"
#include "sharding/src/loss_scaler.h"

namespace lockstep::detail {

/// One call of `backward`, `accumulate` or `idle`.
struct PassRequest {
  /// Unset for `idle`.
  std::optional<at::Tensor> loss{};
  double weight = 0;
  bool is_summed = false;
  bool is_last = true;
};

/// The protocol of a training step: what ranks tell each other, and when.
///
/// The ranks meet before their first backward pass, to add up its weights, and again when all have
/// finished. A rank that waits at either meeting follows the others' layers (see follower.h).
///
/// The weight has to enter before backward, since synchronised batch norm carries gradient between
/// ranks, and has to be near 1, since a raw token count overflows half precision. So a pass is
/// seeded with weight / reference, where the reference is the step's first non-zero total, and the
/// sums are multiplied by reference / Σ weight at the end. For one pass a rank, that factor is 1.
class Stepper {
 public:
  /// Collective.
  Stepper(Communicator& group, Replica replica, const DataParallelOptions& options, CallSite site);
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;
  ~Stepper();

  /// Collective. The result is that of the step, if the pass ends it.
  StepResult run(const PassRequest& request, const CallSite& site);

  [[nodiscard]] Communicator& group() const { return *group_; }
  [[nodiscard]] const Replica& replica() const { return replica_; }
  [[nodiscard]] const std::vector<UnusedParameter>& unused() const { return unused_; }
  [[nodiscard]] LossScaler& scaler() { return scaler_; }
  [[nodiscard]] Claims& claims() { return claims_; }
  /// Why the parameters' gradients are not those of a finished step; empty if they may be.
  [[nodiscard]] std::string problem_with_gradients() const;
  /// As `Buckets::coalesce`.
  [[nodiscard]] std::vector<at::Tensor> coalesce(const std::vector<at::Tensor>& gradients) const;

 private:
  struct Step {
    /// The first non-zero total weight of a pass; 0 until there is one.
    double reference = 0;
    double own_weight = 0;
    /// As of the latest opening: some rank has another pass to come.
    bool more_passes = false;
    /// As of the latest opening: some rank's layers may communicate in this step yet.
    bool layers_ahead = false;
  };

  [[nodiscard]] Signature signature(std::string_view moment, const CallSite& site) const;
  void check(const PassRequest& request, Signature& call) const;
  void rebuild(const Signature& call);
  void open(Signature call, double weight, bool is_last);
  void run_pass(const PassRequest& request, Signature& call);
  void offer_buckets(bool finished);
  StepResult close(Signature call);
  void end_step();

  std::shared_ptr<Communicator> group_;
  Replica replica_;
  DataParallelOptions options_;
  int serial_;
  Claims claims_;
  /// Null after an error that may have left the ranks' buckets out of step.
  std::unique_ptr<Gradients> gradients_;
  LossScaler scaler_;
  std::optional<Step> step_;
  bool has_begun_ = false;
  std::vector<UnusedParameter> unused_;
  UnusedHint hint_;
};

/// The door between the public handle and its state.
struct DataParallelAccess {
  static const std::shared_ptr<Stepper>& state(const DataParallel& parallel) {
    return parallel.stepper_;
  }
};

}  // namespace lockstep::detail
