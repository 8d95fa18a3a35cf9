#pragma once

#include "comm/src/backends/device_backend.h"
#include "comm/src/backends/host_copy/pipeline.h"

namespace lockstep::detail {

/// Collectives among the GPUs of one machine, by their copy engines. Each element is reduced on
/// one GPU, so every rank gets the same bits. The arguments are those of `Pipeline`.
std::shared_ptr<DeviceBackend> make_staging_backend(std::shared_ptr<SharedMemory> memory,
                                                    const Bootstrap& ranks, at::Device device);

}  // namespace lockstep::detail
