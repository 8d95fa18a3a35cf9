#pragma once

#include <string>
#include <vector>

#include <lockstep/group.h>

namespace torch::nn {
class Module;
}
namespace torch::jit {
struct Module;
}

namespace lockstep {

/// Collective. Makes a model's batch-norm layers take their statistics over all ranks of `group`,
/// as if its batches were one. Returns the layers' names.
///
/// The model's modules, parameters and saved form do not change, and no other model is affected, a
/// later clone included. In training mode each layer then makes one collective call forward and one
/// backward, so the ranks must reach the same layers in the same order, or be in
/// `DataParallel::idle`. A layer in evaluation mode never communicates. A layer stays synchronised
/// if its tensors are replaced, and one that is added later is synchronised when it first runs.
///
/// Throws for a layer that has neither parameters nor running statistics, which cannot be told from
/// others when it runs. LibTorch itself rejects a local batch of one value per channel. Use
/// `SyncBatchNorm` for both. Also throws for a model that was traced in evaluation mode.
LOCKSTEP_API std::vector<std::string> synchronize_batch_norm(torch::nn::Module& model,
                                                             const Group& group,
                                                             CallSite site = {});
LOCKSTEP_API std::vector<std::string> synchronize_batch_norm(torch::jit::Module& model,
                                                             const Group& group,
                                                             CallSite site = {});

/// Makes a model's batch-norm layers local again, `SyncBatchNorm` ones too. Does not communicate.
LOCKSTEP_API void desynchronize_batch_norm(torch::nn::Module& model);
LOCKSTEP_API void desynchronize_batch_norm(torch::jit::Module& model);

/// Collective. Gives every rank of `group` the same running statistics: the mean over its ranks,
/// each weighted by the batches that it has tracked. Call it before evaluating or saving a model
/// whose batch norm spans less than `group`, since each smaller group keeps statistics of its own.
LOCKSTEP_API void average_running_statistics(torch::nn::Module& model, const Group& group,
                                             CallSite site = {});
LOCKSTEP_API void average_running_statistics(torch::jit::Module& model, const Group& group,
                                             CallSite site = {});

}  // namespace lockstep
