#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/synchronize_batch_norm.h>

#include "sync_bn/src/layer.h"

namespace lockstep::detail {

/// A batch-norm layer that was found in a model.
struct FoundLayer {
  /// Its path in the model; empty if it is the model.
  std::string name;
  NormTensors tensors;
  /// 0 where nothing tells.
  std::int64_t channels;
  /// Does not keep the model alive.
  std::function<bool()> is_training;
  /// Set for a `SyncBatchNorm` module, which needs no interception: hands it its new layer.
  std::function<void(std::shared_ptr<NormLayer>)> rebind{};
};

/// Each layer once, under its first name.
std::vector<FoundLayer> find_layers(torch::nn::Module& model);
std::vector<FoundLayer> find_layers(torch::jit::Module& model);

/// Makes TorchScript run this model's methods as they are written. Its optimiser would otherwise
/// swap `aten::batch_norm` for lower operators after a few runs, and the layers would turn local.
void keep_unoptimised(const torch::jit::Module& model);

}  // namespace lockstep::detail
