#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

// Gives an operator's results on host tensors, as its CUDA kernel would.

namespace mock {

using Stack = std::vector<c10::IValue>;

/// A value with each defined tensor in it replaced.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

bool is_written(const c10::Argument& argument);

/// False for the few operators that only CUDA has, and that are not written out here.
bool can_compute(const c10::OperatorHandle& op);

/// `generator` serves the operators that draw numbers and take none.
Stack compute(const c10::OperatorHandle& op, const Stack& arguments,
              const at::Generator& generator);

}  // namespace mock
