#pragma once

#include <functional>
#include <string_view>

#include <ATen/core/Tensor.h>

namespace lockstep::launch {

/// Plain MPI's form of the collective `op` on the floats of `data`, as a call that returns its
/// result. `part` is one rank's count. Null in a job that MPI has not started.
std::function<at::Tensor()> by_plain_mpi(std::string_view op, const at::Tensor& data, int ranks,
                                         int part);

}  // namespace lockstep::launch
