#include "tests/support/paths.h"

#include <unistd.h>

#include <cstdlib>
#include <map>
#include <stdexcept>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/src/device/platform.h"
#include "comm/src/plan/inventory.h"
#include "tests/support/test_backend.h"
#include "tests/support/test_device.h"

namespace lockstep::testing {
namespace {

class HostPlatform final : public detail::Platform {
 public:
  [[nodiscard]] int partition_of(int rank) const override {
    return test_path() == "nodes" ? rank / 2 : 0;
  }
  [[nodiscard]] bool may_share_memory() const override { return test_path() != "mpi"; }
};

/// LOCKSTEP_TEST_FAULT makes the link fail at its start, unless the NCCL variable that
/// LOCKSTEP_TEST_CURE names has been set by then.
void inject_fault() {
  const char* fault = std::getenv("LOCKSTEP_TEST_FAULT");
  const char* cure = std::getenv("LOCKSTEP_TEST_CURE");
  if (fault == nullptr || (cure != nullptr && std::getenv(cure) != nullptr)) return;
  const std::map<std::string, LinkFault> faults{{"hang", LinkFault::hangs},
                                                {"zeros", LinkFault::delivers_zeros},
                                                {"error", LinkFault::fails_to_start}};
  set_link_fault(faults.at(fault));
}

/// Each rank has a device of its own, unless FAKE_GPUS describes a machine to the fake NVML.
class SecondDevicePlatform final : public detail::Platform {
 public:
  [[nodiscard]] bool supports_devices() const override { return true; }
  [[nodiscard]] std::vector<std::string> device_uuids() const override {
    if (std::getenv("FAKE_GPUS") != nullptr) return detail::visible_gpus(detail::take_inventory());
    return {"GPU-" + std::to_string(getpid())};
  }
  at::Device activate(int /*index*/) override { return device_; }
  c10::intrusive_ptr<c10d::Backend> connect(const c10::intrusive_ptr<c10d::Store>& store,
                                            const detail::BackendSpec& spec) override {
    inject_fault();
    return connect_test_backend(*store, spec);
  }

 private:
  at::Device device_ = register_test_device();
};

bool enter_cuda(bool through_nccl) {
  const auto gpus = std::ssize(detail::current_platform()->device_uuids());
  if (gpus == 0) return false;
  setenv("LOCKSTEP_SHARE_GPUS", "1", 1);
  const char* ranks = std::getenv("OMPI_COMM_WORLD_SIZE");
  if (!through_nccl) {
    setenv("LOCKSTEP_LINK", "staging", 1);
  } else if (ranks != nullptr && std::stoi(ranks) > gpus) {
    // NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    setenv("NCCL_HOSTID", std::to_string(getpid()).c_str(), 1);
    setenv("LOCKSTEP_LINK", "sockets", 1);
  }
  return true;
}

}  // namespace

std::string_view test_path() {
  const char* path = std::getenv("LOCKSTEP_TEST_PATH");
  return path != nullptr ? path : "window";
}

bool enter_test_path() {
  const std::string_view path = test_path();
  if (path == "cuda-staging" || path == "cuda-nccl") return enter_cuda(path == "cuda-nccl");
  if (path == "staging" || path == "link") {
    if (path == "staging") setenv("LOCKSTEP_LINK", "staging", 1);
    detail::current_platform() = std::make_shared<SecondDevicePlatform>();
  } else if (path == "window" || path == "mpi" || path == "nodes") {
    detail::current_platform() = std::make_shared<HostPlatform>();
  } else {
    throw std::invalid_argument("unknown LOCKSTEP_TEST_PATH: " + std::string(path));
  }
  return true;
}

}  // namespace lockstep::testing
