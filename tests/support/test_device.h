#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

// A second kind of device for machines without a GPU. It computes with the CPU's kernels, but is
// like CUDA where that matters: the host crashes if it touches its memory, operators refuse to mix
// it with host tensors, and backward runs on a thread of its own.

namespace lockstep::testing {

/// Makes the device known to LibTorch, and returns it.
at::Device register_test_device();

/// A host tensor over the memory of a tensor on the test device.
at::Tensor host_alias(const at::Tensor& tensor);

/// How often the host has read from the device in a way that would wait for a GPU.
std::int64_t host_synchronisations();

}  // namespace lockstep::testing
