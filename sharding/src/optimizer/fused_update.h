#pragma once

#include <optional>
#include <span>

#include "sharding/src/optimizer/update_rules.h"
#include "sharding/src/tensors/partition.h"

namespace lockstep::detail {

/// What an optimizer remembers of one parameter, by the names in LibTorch.
struct Moments {
  /// Unset for an algorithm that does not count.
  std::optional<std::int64_t> step{};
  /// Each has an element for each of the parameter's.
  std::map<std::string, at::Tensor> tensors{};
};

/// What a rank keeps for its part of one parameter.
struct PartState {
  /// Empty until its first update. A parameter may be unused in some steps, so each counts its own.
  Moments moments{};
  /// The part in float, for a half or bfloat16 parameter that has been updated.
  at::Tensor master{};
};

struct OwnPart {
  /// Both are whole and contiguous.
  at::Tensor weights;
  at::Tensor gradient;
  /// Not empty.
  Range range;
  PartState* state;
};

/// Updates the parts in place, with a number of operators that grows with their bytes and not with
/// their number: small parts that have taken as many steps are packed into one vector.
void update_parts(const UpdateRule& rule, const Hyperparameters& options,
                  const Hyperparameters& defaults, std::span<const OwnPart> parts);

}  // namespace lockstep::detail
