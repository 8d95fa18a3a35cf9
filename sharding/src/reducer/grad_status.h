#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sharding/src/model/model_view.h"
#include "sharding/src/reducer/buckets.h"

namespace lockstep::detail {

/// What became of one parameter's gradient in one step. The ranks' records merge by their maximum.
struct GradStatus {
  /// When in its pass the gradient came, from 1; 0 if none did.
  std::int32_t arrival = 0;
  /// The rank ran backward, and no pass reached the parameter.
  std::int32_t missed = 0;
  /// The rank's last pass did not reach the parameter exactly once.
  std::int32_t irregular = 0;
  /// A gradient came after its bucket was launched.
  std::int32_t late = 0;
  /// The step began with a gradient that the last step had not put there.
  std::int32_t external = 0;
  /// A local backward added to the gradient within the step.
  std::int32_t local_backward = 0;
  /// One more than the number of in-place edits of the last step's sharded gradient, or 0 if that
  /// gradient was dropped. With the negative, the merge shows whether the ranks differ. A drift
  /// check could not, since a sharded optimizer keeps the parameters equal.
  std::int32_t edits = 0;
  std::int32_t negated_edits = 0;
};

/// Collective: the check that ends a step, which also throws any rank's problem on all of them.
std::vector<GradStatus> merge_statuses(CheckedGroup& group, const CollectiveCall& call,
                                       std::span<const GradStatus> own);

/// Why the gradients that the step began with cannot be carried on; empty if they can.
std::string problem_with_leftovers(std::span<const NamedTensor> parameters,
                                   std::span<const GradStatus> merged);

/// The order of slots that suits a step like the one that `merged` describes.
std::vector<Buckets::Place> order_for(std::span<const GradStatus> merged);

/// Collective, but communicates only if a parameter was used on some ranks and not on others.
std::vector<UnusedParameter> find_unused(CheckedGroup& group, const CollectiveCall& call,
                                         std::span<const NamedTensor> parameters,
                                         std::span<const GradStatus> own,
                                         std::span<const GradStatus> merged);

/// Names, once, the parameters that no rank used in the first steps: often they are a mistake.
class UnusedHint {
 public:
  void observe(std::span<const NamedTensor> parameters, std::span<const GradStatus> merged);

 private:
  int steps_ = 0;
  std::vector<std::string> suspects_;
};

}  // namespace lockstep::detail
