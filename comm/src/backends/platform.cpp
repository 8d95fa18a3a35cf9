#include "comm/src/backends/platform.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <lockstep/error.h>

#include "comm/internal/streams.h"

namespace lockstep::detail {

c10::Device Platform::activate(int /*index*/) {
  return c10::kCPU;
}

c10::intrusive_ptr<c10d::Backend> Platform::connect(
    const c10::intrusive_ptr<c10d::Store>& /*store*/, const BackendSpec& /*spec*/) {
  throw Error("this build of LibTorch has no NCCL");
}

std::shared_ptr<std::byte> Platform::pin(std::span<std::byte> /*memory*/) const {
  throw Error("this build of LibTorch has no CUDA");
}

std::shared_ptr<Platform>& current_platform() {
  static std::shared_ptr<Platform> platform = native_platform();
  return platform;
}

std::string device_name(c10::Device device) {
  return current_platform()->device_name(device);
}

}  // namespace lockstep::detail
