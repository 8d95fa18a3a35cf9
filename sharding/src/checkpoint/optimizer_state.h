#pragma once

#include <functional>
#include <span>
#include <vector>

#include <lockstep/checkpoints.h>

#include "sharding/src/checkpoint/manifest.h"
#include "sharding/src/checkpoint/safetensors.h"

// An optimizer's state in a checkpoint. Each rank's file has a part of each state tensor, and the
// parts make the whole when they are joined in the order of ranks. `number` is the optimizer's
// place in the user's list.

namespace lockstep::detail {

/// Makes a change that has been prepared so that it cannot fail.
using Commit = std::function<void()>;

/// Throws unless the optimizer is of a known kind, and is for `model` and `group`.
Manifest::Optimizer describe_optimizer(torch::optim::Optimizer& optimizer, const Replica& model,
                                       const Communicator& group);

/// Adds what this rank saves: its share if the optimizer is sharded, and else all on rank 0.
void add_optimizer_state(std::vector<NamedTensor>& tensors, std::size_t number,
                         torch::optim::Optimizer& optimizer, const Replica& model,
                         const Communicator& group);

/// Reads what this rank needs. Throws if `saved` is another optimizer's.
Commit stage_optimizer_state(std::span<const TensorFile> rank_files, std::size_t number,
                             const Manifest::Optimizer& saved, torch::optim::Optimizer& optimizer,
                             const Replica& model, const Communicator& group);

/// The count that a scheduler computes its rates from.
unsigned& step_count_of(torch::optim::LRScheduler& scheduler);

}  // namespace lockstep::detail
