#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sharding/src/model_view.h"
#include "sharding/src/reducer/buckets.h"

namespace lockstep::detail {

/// What became of one parameter in one step. The ranks' records merge by their maximum.
struct Usage {
  /// When in its pass the gradient came, from 1; 0 if none did.
  std::int32_t arrival = 0;
  /// The rank ran backward, and no pass reached the parameter.
  std::int32_t missed = 0;
  /// The rank's last pass did not reach it exactly once.
  std::int32_t irregular = 0;
  /// A gradient came after its bucket was launched.
  std::int32_t late = 0;
  /// The step began with a gradient that the last step had not put there.
  std::int32_t foreign = 0;
  /// A plain `backward()` added to it within the step.
  std::int32_t plain = 0;
  /// A count of what was done to the last step's sharded gradient, 0 if it was dropped; and its
  /// negative, so that the merge shows whether the ranks differ. Their parameters would not.
  std::int32_t edits = 0;
  std::int32_t negated_edits = 0;
};

/// Collective: the check that ends a step, which also throws any rank's problem on all of them.
std::vector<Usage> merge_usage(GroupImpl& group, const CollectiveCall& call,
                               std::span<const Usage> own);

/// Why the gradients that the step began with cannot be carried on; empty if they can.
std::string problem_with_leftovers(std::span<const NamedTensor> parameters,
                                   std::span<const Usage> merged);

/// The order of slots that suits a step like the one that `merged` describes.
std::vector<Buckets::Place> order_for(std::span<const Usage> merged);

/// Collective, but communicates only if a parameter was used on some ranks and not on others.
std::vector<UnusedParameter> find_unused(GroupImpl& group, const CollectiveCall& call,
                                         std::span<const NamedTensor> parameters,
                                         std::span<const Usage> own, std::span<const Usage> merged);

/// Names, once, the parameters that no rank used in the first steps: often they are a mistake.
class UnusedHint {
 public:
  void observe(std::span<const NamedTensor> parameters, std::span<const Usage> merged);

 private:
  int steps_ = 0;
  std::vector<std::string> suspects_;
};

}  // namespace lockstep::detail
