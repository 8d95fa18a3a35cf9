#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "sharding/src/model/torchscript.h"
#include "sync_bn/src/layer.h"

namespace lockstep::detail {

/// A batch-norm layer that was found in a model.
struct FoundLayer {
  /// Its path in the model; empty if it is the model.
  std::string name;
  NormTensors tensors;
  /// 0 where nothing tells.
  std::int64_t channels;
  /// These do not keep the model alive.
  TensorReader read;
  std::function<bool()> is_training;
  /// Set for a `SyncBatchNorm` module, which needs no interception: gives it its new layer.
  std::function<void(std::shared_ptr<NormLayer>)> rebind{};
};

/// Each layer once, under its first name.
std::vector<FoundLayer> find_layers(const ModuleView::Ptr& model,
                                    const std::string& root_path = {});

/// Finds a model's layers anew; nothing once it is gone. Of a model on the stack, which cannot say
/// when that is, it sees the children that it had.
using LayerFinder = std::function<std::optional<std::vector<FoundLayer>>()>;
LayerFinder layer_finder_of(const ModuleView& model);

}  // namespace lockstep::detail
