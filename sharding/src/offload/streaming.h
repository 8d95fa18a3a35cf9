#pragma once

#include <span>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Makes `tensor` stand for the memory, the type and the device of `values`. It stays the same
/// object to every module and optimizer that has it. Unlike `set_data`, this takes a meta tensor.
void repoint(const at::Tensor& tensor, const at::Tensor& values);

/// Gives offloaded weights, in the model's order, to `device`, where they take at most `budget`
/// bytes. The budget must hold the largest weight.
void stream_to(at::Device device, std::span<const at::Tensor> weights, std::int64_t budget,
               bool poisons);

/// An offloaded tensor's values on the CPU, in place and guarded against writes.
at::Tensor read_only_in_store(const at::Tensor& tensor);

}  // namespace lockstep::detail
