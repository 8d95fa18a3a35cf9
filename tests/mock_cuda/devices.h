#pragma once

#include <vector>

#include <cuda_runtime_api.h>

namespace mock {

/// The positions of the cards that CUDA_VISIBLE_DEVICES leaves.
const std::vector<int>& visible_gpus();

/// The calling thread's device. Asking opens a context on it, as most CUDA calls do.
int current_device();

/// Gives a CUDA call's result.
template <class T, class Value>
cudaError_t answer(T* where, Value value) {
  *where = static_cast<T>(value);
  return cudaSuccess;
}

}  // namespace mock
