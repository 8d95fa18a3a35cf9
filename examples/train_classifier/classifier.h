#pragma once

#include <cstdint>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

namespace examples {

/// An ordinary LibTorch model, which knows nothing of ranks: three convolutions and a linear head.
inline torch::nn::Sequential make_classifier(std::int64_t height, std::int64_t width,
                                             std::int64_t num_classes, double dropout) {
  namespace nn = torch::nn;
  nn::Sequential layers;
  std::int64_t channels = 1;
  for (const auto& [filters, stride] : {std::pair{16, 1}, {32, 2}, {64, 2}}) {
    // No bias: batch norm would cancel it, and Adam would amplify the rounding noise that is left.
    layers->push_back(
        nn::Conv2d(nn::Conv2dOptions(channels, filters, 3).stride(stride).padding(1).bias(false)));
    layers->push_back(nn::BatchNorm2d(filters));
    layers->push_back(nn::ReLU());
    channels = filters;
    height = (height + stride - 1) / stride;
    width = (width + stride - 1) / stride;
  }
  layers->push_back(nn::Flatten());
  layers->push_back(nn::Dropout(dropout));
  layers->push_back(nn::Linear(channels * height * width, num_classes));
  return layers;
}

}  // namespace examples
