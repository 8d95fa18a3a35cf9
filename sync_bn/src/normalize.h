#pragma once

#include <memory>

#include "sync_bn/src/layer.h"

namespace lockstep::detail {

/// Collective. Training-mode batch norm with the statistics of the layer's group, as a node of
/// autograd's graph. `weight` and `bias` may be undefined.
at::Tensor normalize(const std::shared_ptr<NormLayer>& layer, const at::Tensor& input,
                     const at::Tensor& weight, const at::Tensor& bias, NormSettings settings);

}  // namespace lockstep::detail
