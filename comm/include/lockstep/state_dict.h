#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

#include <ATen/core/Tensor.h>

namespace lockstep {

using StateValue = std::variant<std::int64_t, double, std::string, at::Tensor>;

/// An object's state, in the form that a checkpoint keeps. Tensors come back on the CPU.
using StateDict = std::map<std::string, StateValue>;

}  // namespace lockstep
