#include "comm/src/backends/platform.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <lockstep/error.h>

#include "comm/internal/streams.h"

namespace lockstep::detail {

c10::intrusive_ptr<c10d::Backend> Platform::connect(
    const c10::intrusive_ptr<c10d::Store>& /*store*/, c10::Device /*device*/,
    const Bootstrap& /*ranks*/) {
  throw Error("this build of LibTorch has no NCCL");
}

std::shared_ptr<std::byte> Platform::pin(std::span<std::byte> /*memory*/) const {
  throw Error("this build of LibTorch has no CUDA");
}

std::string device_name(c10::Device device) {
  return current_platform()->device_name(device);
}

}  // namespace lockstep::detail
