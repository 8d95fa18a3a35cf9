#pragma once

#include <functional>
#include <memory>

#include "sync_bn/src/discovery.h"

// A C++ model cannot have its layers swapped: `forward` is not virtual, and `replace_module` does
// not reach the members that hold them. So Lockstep registers a kernel for `aten::batch_norm` that
// knows a layer by one of its tensors and passes all other calls on.

namespace lockstep::detail {

/// Synchronises the training-mode calls of `aten::batch_norm` that have `key` as their running mean
/// or, having none, as their weight. `is_training` is asked too, since a layer without running
/// statistics makes such calls in evaluation mode as well.
void intercept(const at::Tensor& key, std::shared_ptr<NormLayer> layer,
               std::function<bool()> is_training);

void stop_intercepting(const at::Tensor& key);

/// Synchronises the layers that a model gains later, each when it first runs. `model` is its
/// address.
void watch_for_layers(const void* model, LayerFinder find, CheckedGroup& group, CallSite site);
void stop_watching(const void* model);

}  // namespace lockstep::detail
