#pragma once

#include <memory>

#include "sharding/src/checkpoint/optimizer_adapter.h"
#include "sharding/src/checkpoint/rank_files.h"

// Where an optimizer's state lies in the ranks' files, as docs/reference/formats.md specifies.
// `number` is its place in the user's list.

namespace lockstep::detail {

/// Collective. Adds what this rank saves: its share if the optimizer is sharded, and else all on
/// rank 0.
void add_optimizer_state(RankContents& contents, std::size_t number,
                         const OptimizerAdapter& adapter, CheckedGroup& group, CollectiveCall call);

/// The saved state of one optimizer, whatever its layout and its number of ranks.
class SavedOptimizer {
 public:
  virtual ~SavedOptimizer() = default;

  /// The member's range of a quantity, on its device; undefined if that was not saved.
  virtual at::Tensor read(const std::string& quantity, const OptimizerAdapter::Member& member,
                          at::ScalarType dtype) = 0;
  virtual std::optional<std::int64_t> step_of(const OptimizerAdapter::Member& member) = 0;
};

/// `adapter` has the parameters that the manifest lists. The arguments must outlive the result.
std::unique_ptr<SavedOptimizer> open_optimizer(RankFiles& files, const Manifest& manifest,
                                               std::size_t number, const OptimizerAdapter& adapter);

}  // namespace lockstep::detail
